//! A window's progress on a grid of time, in memory of a fixed size.

use std::ops::Range;

/// When a window outgrows this many marks, every other one is dropped and the grid is twice as wide.
const MARKS: usize = 8192;
/// A cell of the grid is left out when a thread's queues were starved for more than one part in this many of it.
const STARVED_ONE_IN: u64 = 50;

/// One thread's progress. Times are ticks since the start, which all threads share.
pub struct Timeline {
    width: u64,
    /// The messages completed by each multiple of the width.
    marks: Vec<f64>,
    next_mark: u64,
    last_time: u64,
    last_total: u64,
    /// The time and the total at which the window opened.
    opening: (u64, u64),
    /// The window ended while messages were still in flight.
    is_cut: bool,
    /// For each cell of the grid, the ticks in which the queues may have stood empty because the thread was away.
    starved_cells: Vec<u64>,
    starved: u64,
    starved_until: u64,
}

/// Rates are messages per tick.
#[derive(Debug, PartialEq)]
pub struct Extremes {
    pub worst: f64,
    pub best: f64,
    pub width: u64,
}

impl Timeline {
    pub fn new(width: u64) -> Self {
        Self {
            width,
            marks: Vec::with_capacity(MARKS),
            next_mark: width,
            last_time: 0,
            last_total: 0,
            opening: (0, 0),
            is_cut: false,
            starved_cells: vec![0; MARKS],
            starved: 0,
            starved_until: 0,
        }
    }

    /// Completions are spread over the time since the last ones: a poller that was late is no stall of the link.
    #[inline]
    pub fn advance(&mut self, time: u64, total: u64) {
        if self.next_mark <= time {
            self.mark_until(time, total);
        }
        (self.last_time, self.last_total) = (time, total);
    }

    fn mark_until(&mut self, time: u64, total: u64) {
        let per_tick = (total - self.last_total) as f64 / (time - self.last_time) as f64;
        while self.next_mark <= time {
            let count = ((time - self.next_mark) / self.width + 1).min((MARKS - self.marks.len()) as u64);
            let first = self.last_total as f64 + (self.next_mark - self.last_time) as f64 * per_tick;
            let step = self.width as f64 * per_tick;
            self.marks.extend((0..count as i32).map(|mark| first + f64::from(mark) * step));
            if self.marks.len() == MARKS {
                self.widen();
            }
            self.next_mark = (self.marks.len() as u64 + 1) * self.width;
        }
    }

    #[cold]
    fn widen(&mut self) {
        for at in 0..MARKS / 2 {
            self.marks[at] = self.marks[2 * at + 1];
            self.starved_cells[at] = self.starved_cells[2 * at] + self.starved_cells[2 * at + 1];
        }
        self.marks.truncate(MARKS / 2);
        self.starved_cells[MARKS / 2..].fill(0);
        self.width *= 2;
    }

    /// The thread was away, so `during` says nothing of the link. Its queues stood empty for `idle` ticks of that.
    pub fn starve(&mut self, during: Range<u64>, idle: u64) {
        self.starved += idle;
        self.starved_until = self.starved_until.max(during.end);
        for cell in during.start / self.width..during.end.div_ceil(self.width).min(MARKS as u64) {
            let overlap = during.end.min((cell + 1) * self.width) - during.start.max(cell * self.width);
            self.starved_cells[cell as usize] += overlap;
        }
    }

    /// Leaves all that has been recorded so far out of the window.
    pub fn open(&mut self) {
        self.opening = (self.last_time, self.last_total);
        self.starved = 0;
    }

    /// Leaves this many ticks out of the window at each end, or as near to that as the grid allows.
    pub fn trim(&mut self, margin: u64) {
        let begin = (self.opened() + margin).next_multiple_of(self.width);
        let end = self.last_time.saturating_sub(margin) / self.width * self.width;
        if margin > 0 && begin < end {
            self.opening = (begin, self.at(begin).round() as u64);
            (self.last_time, self.last_total, self.is_cut) = (end, self.at(end).round() as u64, true);
        }
    }

    /// Ends the window at the last point that was recorded. Nothing more may be.
    pub fn cut(&mut self) {
        self.is_cut = true;
    }

    pub fn width(&self) -> u64 {
        self.width
    }

    pub fn opened(&self) -> u64 {
        self.opening.0
    }

    /// Inside the window.
    pub fn messages(&self) -> u64 {
        self.last_total - self.opening.1
    }

    pub fn starved(&self) -> u64 {
        self.starved
    }

    /// The end of the last time that says nothing of the link.
    pub fn unsure_until(&self) -> u64 {
        self.starved_until.max(self.opened())
    }

    pub fn total(&self) -> u64 {
        self.last_total
    }

    pub fn end(&self) -> u64 {
        self.last_time
    }

    /// `cell` is one of this grid's, or of a wider one's.
    fn is_starved(&self, cell: &Range<u64>) -> bool {
        let own = (cell.start / self.width) as usize..cell.end.div_ceil(self.width) as usize;
        let starved: u64 = self.starved_cells.iter().take(own.end).skip(own.start).sum();
        starved * STARVED_ONE_IN > cell.end - cell.start
    }

    /// `time` lies on the grid, or past the end.
    fn at(&self, time: u64) -> f64 {
        match (time / self.width).checked_sub(1) {
            _ if time >= self.last_time => self.last_total as f64,
            Some(mark) => {
                self.marks.get(mark as usize).map_or(self.last_total as f64, |by| by.min(self.last_total as f64))
            }
            None => 0.0,
        }
    }
}

/// The part of the grid in which every thread's window was open.
fn common_window(threads: &[&Timeline], grid: u64) -> Option<Range<u64>> {
    let begin = threads.iter().map(|thread| thread.opened()).max()?.next_multiple_of(grid);
    let last = threads.iter().map(|thread| thread.end()).max()?;
    let first_cut = threads.iter().filter(|thread| thread.is_cut).map(|thread| thread.end()).min();
    Some(begin..first_cut.filter(|cut| *cut < last).map_or(last, |cut| cut / grid * grid))
}

/// Over intervals of at least `least_ticks` that average at least `least_messages`. They are made of the cells in
/// which no thread was starved, and the last takes in the remainder.
pub fn extremes(threads: &[&Timeline], least_messages: u64, least_ticks: u64) -> Option<Extremes> {
    let grid = threads.iter().map(|thread| thread.width).max()?;
    let window = common_window(threads, grid)?;
    let ticks = window.end.checked_sub(window.start)?;
    let by = |time| threads.iter().map(|thread| thread.at(time)).sum::<f64>();
    let for_messages = ticks as f64 * least_messages as f64 / (by(window.end) - by(window.start));
    // A time that is a whole number of cells can come to a few ticks more.
    let least = (for_messages as u64).max(least_ticks - least_ticks / 100_000).max(1);
    let width = least.checked_next_multiple_of(grid).filter(|width| ticks / width >= 3)?;

    let cells = window.clone().step_by(grid as usize).map(|start| start..(start + grid).min(window.end));
    let cells: Vec<_> = cells.filter(|cell| !threads.iter().any(|thread| thread.is_starved(cell))).collect();
    let ticks_in = |cells: &[Range<u64>]| cells.iter().map(|cell| cell.end - cell.start).sum::<u64>();
    let count = Some((ticks_in(&cells) / width) as usize).filter(|count| *count > 0)?;
    let length = (width / grid) as usize;
    let rates = (1..=count).map(|interval| {
        let cells = &cells[(interval - 1) * length..if interval == count { cells.len() } else { interval * length }];
        cells.iter().map(|cell| by(cell.end) - by(cell.start)).sum::<f64>() / ticks_in(cells) as f64
    });
    let (worst, best) = rates.fold((f64::INFINITY, 0.0), |(worst, best), rate| (rate.min(worst), rate.max(best)));
    Some(Extremes { worst, best, width })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn extremes(threads: &[Timeline], least_messages: u64) -> Option<Extremes> {
        super::extremes(&Vec::from_iter(threads), least_messages, 0)
    }

    /// One message at each of these times, on a grid of 100.
    fn thread(times: impl Iterator<Item = u64>) -> Timeline {
        let mut timeline = Timeline::new(100);
        times.zip(1..).for_each(|(time, total)| timeline.advance(time, total));
        timeline
    }

    #[test]
    fn a_steady_stream_has_no_dip_wherever_its_completions_fall() {
        let found = extremes(&[thread((1..=1000).map(|n| n * 7))], 20).unwrap();
        assert!((found.worst * 7.0 - 1.0).abs() < 1e-9 && (found.best * 7.0 - 1.0).abs() < 1e-9, "{found:?}");
        assert_eq!(found.width, 200);
    }

    #[test]
    fn a_stall_shows_even_in_the_remainder() {
        assert!(extremes(&[thread((1..=1000).chain(1300..2000))], 20).unwrap().worst < 0.01);
        assert!(extremes(&[thread((1..=1000).chain([1099]))], 20).unwrap().worst < 0.51);
    }

    #[test]
    fn threads_that_take_turns_add_up_to_a_steady_stream() {
        let turn = |own| thread((1..=1000).filter(move |time| (time - 1) / 100 % 2 == own));
        let found = extremes(&[turn(0), turn(1)], 20).unwrap();
        assert!(found.worst > 0.98 && found.best < 1.02, "{found:?}");
    }

    #[test]
    fn a_dip_that_is_shorter_than_the_least_interval_is_averaged_over_it() {
        let dipping = thread((1..=1000).chain(1201..=4000));
        let found = super::extremes(&[&dipping], 20, 1000).unwrap();
        assert!((found.worst - 0.8).abs() < 0.01 && found.width == 1000, "{found:?}");
    }

    #[test]
    fn neither_the_time_before_the_opening_nor_that_after_one_threads_cut_is_an_interval() {
        let mut early = thread(450..=450);
        early.open();
        (451..=1030).zip(2..).for_each(|(time, total)| early.advance(time, total));
        early.cut();
        assert_eq!((early.opened(), early.messages()), (450, 580));
        let found = extremes(&[early, thread(1..=1500)], 20).unwrap();
        assert_eq!((found.worst, found.best), (2.0, 2.0));
    }

    #[test]
    fn starved_cells_stay_out_when_the_grid_widens() {
        let mut timeline = thread((1..=1000).chain(3000..=4000));
        timeline.starve(1000..3000, 2000);
        (4001..=2_000_000).zip(2002..).for_each(|(time, total)| timeline.advance(time, total));
        assert_eq!(extremes(&[timeline], 20).map(|found| (found.worst, found.width)), Some((1.0, 400)));
    }

    #[test]
    fn there_is_no_worst_of_two() {
        assert_eq!(extremes(&[thread(1..=299)], 20), None);
        assert_eq!(extremes(&[thread((1..=59).map(|n| n * 100))], 20), None);
        assert_eq!(extremes(&[thread(0..0)], 20), None);
    }

    #[test]
    fn a_long_window_widens_the_grid_and_keeps_its_memory() {
        let long = thread((1..=400_000).map(|n| n * 5));
        let short = thread((1..=100_000).map(|n| n * 4));
        assert_eq!((long.marks.capacity(), long.width), (MARKS, 400));
        let found = extremes(&[long, short], 20).unwrap();
        assert!((found.worst - 0.2).abs() < 1e-9 && (found.best - 0.45).abs() < 1e-9, "{found:?}");
    }
}
