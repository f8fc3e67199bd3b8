//! One thread's part at the sending end of a stream. Every bandwidth that the program reports was sent by it.
//!
//! A timed flow keeps its queues full until its measurement window has closed, so the drain is not counted. On a long
//! link the window opens once the first messages have completed. If there are too few messages for a cutoff, or the
//! flow has a fixed count, the window runs from the first post to the last completion, so that no message is only
//! partly inside it.

use std::ops::Range;
use std::time::Duration;

use anyhow::Result;
use plan::{Batching, FlowSpec};
use verbs::Poller;

use super::cells::CellWriter;
use super::meter::{Count, Meter, Shape};
use super::pacer::{LONGEST_CATCH_UP, Pacer};
use super::queues::{CompletionBatch, MOST_COMPLETIONS, Queues};
use super::send_window::{DRAIN_SHARE, Goal, SendWindow};
use super::stop::{LoopContext, stalled};
use super::task::{Report, Stopwatch, Task, Turn};

/// The clock is read about this often while polls are quick.
const CLOCK_PERIOD: Duration = Duration::from_micros(10);
const MOST_POLLS_UNTIMED: u32 = 64;

/// What one queue may post.
struct Credit {
    /// Requests that it may post now.
    room: u32,
    /// The requests that it has yet to post, and its total of posted requests once it has posted them.
    left: u64,
    end: u64,
    /// When queues take turns, the first queue that is offered the room which this one's completions free.
    next_turn: usize,
    /// When queues take turns, whether this one has a request in flight or the room to post one.
    has_turn: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Unstarted,
    /// The first messages are crossing a long link.
    Filling,
    Open,
    /// Posting has stopped, or will stop when the message count is reached.
    Draining,
    Drained,
}

/// Times are ticks since the threads started. No two senders share a cache line.
#[repr(align(128))]
pub struct Sender<'a, Q> {
    queues: &'a mut Q,
    context: LoopContext<'a>,
    credits: Vec<Credit>,
    meter: Meter,
    goal: Goal,
    duration: u64,
    phase: Phase,
    /// The caller fixed the measurement window, so it does not open at a completion.
    is_fixed: bool,
    is_far: bool,
    /// The peer's requests come on the same queues.
    serves: bool,
    takes_turns: bool,
    /// The ticks that one of its messages is expected to take.
    pace: f64,
    round_trip: u64,
    grid: u64,
    /// The fewest messages at which a cutoff is used. With fewer, the partly sent ones would be over 1% of the total.
    least_to_cut: u64,
    /// The ticks without a completion after which the flow has stalled.
    timeout: u64,
    /// Under a rate limit, the pacer and the index of the queue that posts next.
    pacer: Option<(Pacer, usize)>,
    batching: Batching,
    in_flight: u64,
    completed: u64,
    /// How many polls a turn makes. It adapts so that the clock is read about once in each `CLOCK_PERIOD`.
    polls: u32,
    most_polls: u32,
    period: u64,
    last_turn: u64,
    last_completion: u64,
    /// The fewest requests that any queue had left at the last count, and how many the fast path has posted since then.
    least_left: u64,
    reposted: u64,
    /// The thread's time off its CPU and the total time observed, both as of the window's close.
    cpu_use: Option<(u64, u64)>,
}

impl Credit {
    #[inline(always)]
    fn refill(&mut self, queues: &mut impl Queues, own: usize) -> Result<u64> {
        self.post_up_to(self.room, queues, own)
    }

    #[inline(always)]
    fn post_up_to(&mut self, room: u32, queues: &mut impl Queues, own: usize) -> Result<u64> {
        let last = self.left <= room.into();
        let room = if last { self.left as u32 } else { room };
        let posted = if room == 0 { 0 } else { queues.post(own, room, last)? };
        self.room -= posted;
        self.left -= u64::from(posted);
        Ok(posted.into())
    }
}

/// The measurement window that all threads of a flow share. If each closed its own at one of its completions, there
/// would be a time in which only some threads are counted. Queues that cannot fill a long link are the exception: they
/// complete in one burst for each round trip, and a fixed window could split a burst.
fn window_of_threads(spec: &FlowSpec, goal: Goal, window: &SendWindow) -> Option<Range<Duration>> {
    let (Goal::Cutoff(time), 2..) = (goal, spec.threads) else { return None };
    let filling = if window.is_far(goal) { 2.0 * window.pace.round_trip } else { 0.0 };
    let fills_link = f64::from(window.total(spec)) * window.pace.seconds_per_message >= filling;
    let opening = Duration::from_secs_f64(filling);
    fills_link.then(|| opening..opening + time)
}

impl<'a, Q: Queues> Sender<'a, Q> {
    /// Creates the sender for thread number `thread` of the flow.
    #[allow(clippy::too_many_arguments, reason = "they are the fields of `Work::Stream`, and where it runs")]
    pub fn new(
        queues: &'a mut Q,
        spec: &FlowSpec,
        thread: usize,
        goal: Goal,
        window: &SendWindow,
        measured: Option<Range<Duration>>,
        cells: Option<CellWriter>,
        context: LoopContext<'a>,
    ) -> Self {
        let (clock, batching) = (context.clock, window.batching);
        let (goal, measured) = match window_of_threads(spec, goal, window).filter(|_| measured.is_none()) {
            Some(common) => (Goal::Cutoff(common.end), Some(common)),
            None => (goal, measured),
        };
        queues.tune(spec.size, batching);
        let (threads, count) = (spec.threads as usize, queues.queues());
        let turns = window.turns.map_or(count, |turns| (turns as usize / threads).clamp(1, count));
        let credit = |own: usize| {
            let (number, qps) = ((own * threads + thread) as u64, u64::from(spec.qps));
            let left = if let Goal::Count(all) = goal { all / qps + u64::from(number < all % qps) } else { u64::MAX };
            let (room, end) = (if own < turns { window.depth } else { 0 }, queues.posted(own).saturating_add(left));
            Credit { room, left, end, next_turn: (own + turns) % count, has_turn: own < turns }
        };

        let second = clock.ticks(Duration::from_secs(1)) as f64;
        let of_link = second * window.pace.seconds_per_message * threads as f64;
        let of_limit = spec.rate.map(|rate| second / rate * f64::from(spec.qps) / count as f64);
        let pace = of_link.max(of_limit.unwrap_or(0.0));

        let catch_up = clock.ticks(LONGEST_CATCH_UP);
        let pacer =
            of_limit.map(|pace| (Pacer::new(pace, of_link * f64::from(batching.batch), catch_up, batching.batch), 0));
        let is_far = measured.is_none() && window.is_far(goal);
        // Queues share the link, so each may be nearly through a signalled group before any completes.
        let partly_sent = count as u64 * u64::from(batching.signal_every);

        let shape = Shape {
            catch_up: if pacer.is_some() { catch_up } else { 0 },
            shares_link: threads > 1,
            ..Shape::of(spec, window, (count as u64, turns as u64), pace, clock)
        };
        let Shape { grid, round_trip, .. } = shape;
        let mut meter = Meter::new(shape, cells);
        if let Some(measured) = &measured {
            meter.fix_window(clock.ticks(measured.start)..clock.ticks(measured.end));
        }
        Self {
            credits: (0..count).map(credit).collect(),
            queues,
            context,
            meter,
            goal,
            duration: if let Goal::Time(time) | Goal::Cutoff(time) = goal { clock.ticks(time) } else { 0 },
            phase: Phase::Unstarted,
            is_fixed: measured.is_some(),
            is_far,
            serves: spec.bidir,
            takes_turns: turns < count,
            pace,
            round_trip,
            grid,
            least_to_cut: if is_far { 0 } else { 100 * partly_sent },
            timeout: clock.ticks(context.timeout).saturating_add((pace * partly_sent as f64) as u64),
            most_polls: if context.sleeps || pacer.is_some() { 1 } else { MOST_POLLS_UNTIMED },
            pacer,
            batching,
            in_flight: 0,
            completed: 0,
            polls: 1,
            period: clock.ticks(CLOCK_PERIOD),
            last_turn: 0,
            last_completion: 0,
            least_left: 0,
            reposted: 0,
            cpu_use: None,
        }
    }

    #[cold]
    fn begin(&mut self, watch: &mut Stopwatch) -> Result<Turn> {
        let now = watch.read();
        (self.last_turn, self.last_completion) = (now, now);
        self.phase = match self.goal {
            Goal::Count(_) => Phase::Draining,
            _ if self.is_far => Phase::Filling,
            _ => Phase::Open,
        };
        if self.pacer.is_none() {
            for (own, credit) in self.credits.iter_mut().enumerate() {
                self.in_flight += credit.refill(self.queues, own)?;
            }
        }
        self.count_what_is_left();
        if !self.is_fixed && !self.is_far {
            self.meter.open(0);
        }
        self.meter.begin(Count { time: now, total: 0 }, self.in_flight, watch);
        if watch.read() - now > watch.long_gap && watch.off_cpu_in_gap > watch.long_gap {
            self.meter.note_late_fill(watch);
        }
        Ok(Turn::Busy)
    }

    #[cold]
    fn serve(&mut self) -> Result<Turn> {
        self.queues.poll(&mut CompletionBatch::default())?;
        self.context.stop.check().map(|()| Turn::Serving)
    }

    /// Whether no queue can reach the end of its count within this turn.
    #[inline]
    fn has_plenty_left(&mut self) -> bool {
        let most = u64::from(self.polls) * MOST_COMPLETIONS as u64 * u64::from(self.batching.signal_every);
        if self.least_left <= self.reposted + most && self.reposted > 0 {
            self.count_what_is_left();
        }
        self.least_left > self.reposted + most
    }

    fn count_what_is_left(&mut self) {
        for (own, credit) in self.credits.iter_mut().enumerate() {
            credit.left = credit.end - self.queues.posted(own);
        }
        (self.least_left, self.reposted) = (self.credits.iter().map(|credit| credit.left).min().unwrap_or(0), 0);
    }

    /// Assigns what the rate allows to the queues in turn, a batch at a time.
    #[inline(never)]
    fn post_what_is_due(&mut self, now: u64) -> Result<()> {
        let Some((pacer, next)) = &mut self.pacer else { return Ok(()) };
        let due = pacer.due(now);
        let mut posted = 0;
        let mut passed_over = 0;
        while passed_over < self.credits.len() {
            let credit = &mut self.credits[*next];
            if credit.left.min(self.batching.batch.into()) > due - posted {
                break;
            }
            let count = credit.post_up_to(credit.room.min(self.batching.batch), self.queues, *next)?;
            passed_over = if count == 0 { passed_over + 1 } else { 0 };
            posted += count;
            *next = (*next + 1) % self.credits.len();
        }
        pacer.spend(posted);
        self.in_flight += posted;
        Ok(())
    }

    /// Opens the window at a completion that was polled at once, since one that was seen after a delay would inflate
    /// the rate. If none comes soon, any completion will do. If the link stalls before its first completion, the window
    /// opens without one.
    fn open_once_filled(&mut self, now: u64) {
        let last = self.meter.trusted().time;
        let is_prompt = last == now && !self.meter.is_behind();
        if last >= self.round_trip && (is_prompt || now >= self.round_trip + 2 * self.grid) {
            self.meter.open(last);
        } else if last < self.round_trip && now >= 3 * self.round_trip && self.completed == self.meter.trusted().total {
            self.meter.open(self.last_turn);
        } else {
            return;
        }
        self.phase = Phase::Open;
    }

    /// Polls, and posts into the freed room on the queue whose turn it is. Returns how many requests completed.
    #[inline(never)]
    fn poll_and_refill(&mut self) -> Result<u64> {
        let mut batch = CompletionBatch::default();
        let mut completed = 0;
        for _ in 0..self.polls {
            let filled = self.queues.poll(&mut batch)?;
            for done in &batch[..filled] {
                let own = done.queue as usize;
                let next_turn = if self.takes_turns { self.pass_turn(own) } else { own };
                let credit = &mut self.credits[next_turn];
                credit.room += done.count;
                completed += u64::from(done.count);
                self.in_flight -= u64::from(done.count);
                if self.pacer.is_none() {
                    self.in_flight += credit.refill(self.queues, next_turn)?;
                }
            }
            if self.in_flight == 0 {
                break;
            }
        }
        self.least_left = 0;
        Ok(completed)
    }

    /// Passes the turn to another queue. It skips queues that have posted all their messages, and those that already
    /// have a turn and so may be full.
    fn pass_turn(&mut self, own: usize) -> usize {
        let (credits, first) = (&self.credits, self.credits[own].next_turn);
        let is_free = |next: &usize| credits[*next].left > 0 && !credits[*next].has_turn;
        let next = (first..credits.len()).chain(0..first).find(is_free).unwrap_or(own);
        self.credits[own].has_turn = false;
        self.credits[next].has_turn = true;
        next
    }

    #[inline]
    fn is_due(&self, now: u64) -> bool {
        let drains_late = |pace: f64| DRAIN_SHARE * pace * self.in_flight as f64 >= self.duration as f64 - now as f64;
        match self.goal {
            Goal::UntilMessage => self.context.stop.has_pending(),
            Goal::Cutoff(_) => {
                let from = if self.is_fixed { 0 } else { self.meter.opened() };
                self.meter.end_of_burst().is_some_and(|count| count.time.saturating_sub(from) >= self.duration)
            }
            // Stop only if both the warm-up's pace and this window's say that it is time, since a cold start or a stall
            // makes either one look too slow.
            _ => drains_late(self.pace) && (now >= self.duration || drains_late(now as f64 / self.completed as f64)),
        }
    }

    /// Stops posting. The last request of each queue is a signalled one.
    #[cold]
    fn stop_posting(&mut self, watch: &Stopwatch) -> Result<()> {
        (self.phase, self.least_left, self.reposted) = (Phase::Draining, 0, 0);
        let has_enough = self.meter.end_of_burst().is_some_and(|count| count.total >= self.least_to_cut);
        if matches!(self.goal, Goal::Cutoff(_)) && has_enough {
            self.meter.close();
            self.note_cpu_use(watch);
        }
        for (own, credit) in self.credits.iter_mut().enumerate() {
            credit.left = self.queues.has_unsignalled(own).into();
            self.in_flight += credit.refill(self.queues, own)?;
        }
        Ok(())
    }

    fn note_cpu_use(&mut self, watch: &Stopwatch) -> (u64, u64) {
        *self.cpu_use.get_or_insert_with(|| (watch.off_cpu_so_far(), watch.watched()))
    }
}

impl<Q: Queues> Task for Sender<'_, Q> {
    fn turn(&mut self, watch: &mut Stopwatch) -> Result<Turn> {
        match self.phase {
            Phase::Unstarted => return self.begin(watch),
            Phase::Drained => return self.serve(),
            _ => {}
        }
        let is_paced = self.pacer.is_some();
        let stays_full = !self.takes_turns && !is_paced && self.has_plenty_left();
        let reposted = if stays_full { self.queues.poll_and_repost(self.polls)? } else { None };
        self.reposted += reposted.unwrap_or(0);
        let polled = match reposted {
            Some(count) => count,
            None => self.poll_and_refill()?,
        };
        self.completed += polled;

        let now = watch.read();
        self.polls = match now - self.last_turn {
            quick if quick < self.period / 2 => (self.polls * 2).min(self.most_polls),
            slow if slow > self.period * 2 => 1,
            _ => self.polls,
        };
        // The silence is measured to a time before this poll, since the thread may have been descheduled after it.
        if polled > 0 || self.in_flight == 0 {
            self.last_completion = now;
        } else if self.last_turn - self.last_completion > self.timeout {
            self.meter.record_stall(self.last_turn);
            return Err(stalled(self.context.timeout));
        }
        if is_paced {
            self.post_what_is_due(now)?;
        }
        self.meter.look(watch, self.completed, self.in_flight, || self.queues.is_drained());
        self.context.stop.check()?;

        match self.phase {
            Phase::Filling => self.open_once_filled(now),
            Phase::Open if self.is_due(now) => self.stop_posting(watch)?,
            _ => {}
        }
        self.last_turn = now;
        if self.in_flight == 0 && !(is_paced && self.credits.iter().any(|credit| credit.left > 0)) {
            self.phase = Phase::Drained;
            self.note_cpu_use(watch);
            return Ok(if self.serves { Turn::Serving } else { Turn::Done });
        }
        Ok(if polled > 0 { Turn::Busy } else { Turn::Idle })
    }

    fn poller(&mut self) -> Option<&mut Poller> {
        self.queues.poller()
    }

    fn finish(&mut self, watch: &mut Stopwatch) -> Report {
        let (off_cpu, watched) = self.note_cpu_use(watch);
        Report { off_cpu, watched, ..self.meter.finish(self.in_flight == 0) }
    }
}
