//! The sender, the meter and the series on a scripted link, where every figure is known to the digit.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use base::failure::{Code, Failure};
use base::time::Timestamp;
use plan::{Batching, FlowSpec, Length, Op, Test, Tuning};
use proptest::prelude::*;

use super::cells::Cell;
use super::clock::{Clock, Script};
use super::meter::{Count, Meter, Shape};
use super::scripted::{Link, MS, Run, SECOND, ScriptedFlow, US};
use super::send_window::{Goal, Pace, SendWindow};
use super::series::{Event, Series};
use super::stop::StopSignal;
use super::task::Stopwatch;

/// At 100 Gb/s, such a message takes 5 µs.
const SIZE: u64 = 62_500;

fn spec(size: u64, milliseconds: u64) -> FlowSpec {
    let length = Length::Time(Duration::from_millis(milliseconds));
    FlowSpec { length, ..FlowSpec::example(Op::Write, Test::Bw, size) }
}

/// It has a point for each 100 ms, and looks for dips.
fn soak(size: u64, milliseconds: u64) -> FlowSpec {
    FlowSpec { interval: Some(Duration::from_millis(100)), ..spec(size, milliseconds) }
}

fn tuned(spec: FlowSpec, depth: u32, batch: u32, signal_every: u32) -> FlowSpec {
    let (depth, batch, signal_every) = (Some(depth), Some(batch), Some(signal_every));
    FlowSpec { tuning: Tuning { depth, batch, signal_every, ..Tuning::default() }, ..spec }
}

/// Its polls are slow enough for the clock to be read after each, so a completion is seen at its own time.
fn link() -> Link {
    Link { poll: 5 * US, ..Link::of_gbps(100.0) }
}

fn down(milliseconds: Range<u64>) -> Link {
    let outage = milliseconds.start * MS..milliseconds.end * MS;
    Link { outages: vec![outage], ..link() }
}

fn away(milliseconds: Range<u64>) -> Link {
    Link { absences: down(milliseconds).outages, ..link() }
}

fn measure(spec: FlowSpec, link: Link) -> Run {
    ScriptedFlow::new(spec, link).measure().unwrap()
}

/// To a tenth.
fn tenths(value: f64) -> f64 {
    (value * 10.0).round() / 10.0
}

fn gbps(spec: FlowSpec, link: Link) -> f64 {
    tenths(measure(spec, link).throughput.gbps(spec.size))
}

/// In Gb/s: the worst interval, the worst in which the queues were not starved, and the best.
fn extremes(run: &Run) -> [f64; 3] {
    let intervals = run.throughput.intervals.unwrap();
    [intervals.worst_gbps, intervals.worst_undisturbed_gbps.unwrap(), intervals.best_gbps].map(tenths)
}

/// Each one's start and length in milliseconds, and its rate.
fn dips(run: &Run) -> Vec<(u128, f64, f64)> {
    let start = |time: Timestamp| time.unix().as_millis();
    run.dips.iter().map(|dip| (start(dip.started), tenths(dip.seconds * 1e3), tenths(dip.gbps))).collect()
}

fn points(run: &Run) -> Vec<f64> {
    run.history.series.iter().map(|point| tenths(point.gbps)).collect()
}

#[test]
fn a_link_that_is_kept_full_shows_its_rate_at_any_size() {
    for size in [125, 1250, SIZE, 1_250_000, 125_000_000] {
        for (qps, threads) in [(1, 1), (4, 1), (4, 2)] {
            let spec = FlowSpec { qps, threads, ..spec(size, 250) };
            assert_eq!(gbps(spec, Link { poll: 200, ..link() }), 100.0, "{spec:?}");
        }
    }
}

#[test]
fn batching_changes_no_rate_while_the_link_is_kept_full() {
    for (depth, batch, signal_every) in [(2, 1, 1), (16, 4, 4), (16, 1, 8), (16, 8, 2), (128, 32, 64), (128, 7, 10)] {
        for reposts in [false, true] {
            let spec = tuned(spec(SIZE, 250), depth, batch, signal_every);
            assert_eq!(gbps(spec, Link { reposts, ..link() }), 100.0, "{spec:?}");
        }
    }
}

#[test]
fn a_shallow_queue_moves_its_depth_in_each_round_trip() {
    // A message and its completion take 100 µs together.
    let rate = |depth| gbps(tuned(spec(SIZE, 1000), depth, 1, 1), Link { delay: 95 * US, ..link() });
    assert_eq!([1, 2, 10, 20, 40].map(rate), [5.0, 10.0, 50.0, 100.0, 100.0]);
}

#[test]
fn the_warm_up_learns_the_pace_and_the_round_trip() {
    for (size, delay, expected) in [(SIZE, 0, [5.0, 0.0]), (SIZE, 20 * US, [5.0, 20.0]), (1_250_000, 0, [100.0, 0.0])] {
        let pace = ScriptedFlow::new(spec(size, 250), Link { delay, ..link() }).warm_up();
        assert_eq!([pace.seconds_per_message, pace.round_trip].map(|seconds| tenths(seconds * 1e6)), expected);
    }
}

#[test]
fn a_timed_window_holds_neither_the_warm_up_nor_the_drain() {
    let run = measure(spec(SIZE, 250), link());
    assert_eq!((run.window, run.throughput.messages), (0..250 * MS, 50_000.0));
    assert_eq!((run.posted, run.ended), (vec![50_128], 250 * MS + 128 * 5 * US));
}

#[test]
fn on_a_long_link_the_window_opens_once_the_first_message_is_through() {
    let run = measure(spec(1_250_000, 250), Link { delay: 10 * MS, ..link() });
    assert_eq!((run.window, run.throughput.messages), (10_100 * US..260_100 * US, 2500.0));
}

#[test]
fn a_window_of_few_messages_cuts_none_in_two() {
    let run = measure(spec(125_000_000, 250), link());
    assert_eq!((run.window, run.throughput.messages, run.posted), (0..260 * MS, 26.0, vec![26]));
}

#[test]
fn a_counted_window_runs_from_the_first_post_to_the_last_completion() {
    let spec = FlowSpec { length: Length::Count(10_001), qps: 3, ..spec(SIZE, 1) };
    let run = measure(spec, Link { delay: 20 * US, ..link() });
    assert_eq!((run.window, run.throughput.messages), (0..50_025 * US, 10_001.0));
    assert_eq!(run.posted, [3334, 3334, 3333]);
}

#[test]
fn a_common_window_counts_nothing_of_its_margins() {
    let (spec, outages) = (spec(SIZE, 300), vec![20 * MS..60 * MS, 200 * MS..230 * MS, 410 * MS..490 * MS]);
    let mut flow = ScriptedFlow::new(spec, Link { outages, ..link() });
    let (window, time) = (SendWindow::fit(&spec, flow.warm_up()), Duration::from_millis);
    let run = flow.run(Goal::Cutoff(time(500)), window, Some(time(100)..time(400))).unwrap();
    assert_eq!((run.window, tenths(run.throughput.messages)), (100 * MS..400 * MS, 54_000.0));
}

#[test]
fn queue_pairs_that_take_turns_have_one_request_each_though_one_is_slow() {
    let spec = FlowSpec { qps: 3, ..tuned(spec(SIZE, 10), 1, 1, 1) };
    let window = SendWindow { depth: 1, turns: Some(2), batching: Batching::SINGLE, pace: Pace::default() };
    for goal in [Goal::Count(30), Goal::Cutoff(Duration::from_millis(10))] {
        let mut flow = ScriptedFlow::new(spec, Link { first_queue_lag: 100 * US, ..link() });
        let run = flow.run(goal, window, None).unwrap();
        assert_eq!(flow.most_in_flight(), 1, "{goal:?}");
        assert!(!matches!(goal, Goal::Count(_)) || run.posted == [10; 3], "{:?}", run.posted);
    }
}

#[test]
fn a_rate_limit_is_met_in_every_interval() {
    for (rate, expected) in [(1000.0, 0.5), (100_000.0, 50.0), (1e6, 100.0)] {
        for (qps, threads) in [(1, 1), (2, 1)] {
            let run = measure(FlowSpec { rate: Some(rate), qps, threads, ..spec(SIZE, 250) }, link());
            assert_eq!((tenths(run.throughput.gbps(SIZE)), extremes(&run)), (expected, [expected; 3]), "{rate} {qps}");
        }
    }
    let shared = FlowSpec { rate: Some(100_000.0), qps: 3, threads: 2, ..spec(SIZE, 250) };
    assert_eq!(gbps(shared, link()), 50.0);
}

#[test]
fn a_rate_limit_makes_up_for_50_ms_off_the_cpu_and_no_more() {
    let spec = FlowSpec { rate: Some(100_000.0), ..soak(SIZE, 1000) };
    let figures = |run: Run| (tenths(run.throughput.gbps(SIZE)), run.throughput.starved_seconds, dips(&run));
    assert_eq!(figures(measure(spec, away(300..320))), (50.0, 0.0, vec![]));
    assert_eq!(figures(measure(spec, away(300..500))), (42.5, 0.2, vec![]));
}

#[test]
fn an_outage_is_a_dip_and_the_worst_interval() {
    let run = measure(soak(SIZE, 1000), down(300..500));
    assert_eq!((run.throughput.gbps(SIZE), extremes(&run)), (80.0, [0.0, 0.0, 100.0]));
    assert_eq!((dips(&run), run.throughput.starved_seconds), (vec![(300, 200.0, 0.0)], 0.0));
    assert_eq!(points(&run), [100.0, 100.0, 100.0, 0.0, 0.0, 100.0, 100.0, 100.0, 100.0, 100.0]);
}

#[test]
fn what_completes_after_an_outage_is_not_spread_over_it_by_a_thread_that_was_away() {
    for leaves_after_poll in [false, true] {
        let absence = 497 * MS..500_200 * US;
        let link = Link { absences: vec![absence], leaves_after_poll, ..down(300..500) };
        assert_eq!(measure(soak(SIZE, 1000), link).history.series[3].gbps, 0.0);
    }
}

#[test]
fn an_outage_of_less_than_an_interval_shows_in_proportion() {
    assert_eq!(dips(&measure(soak(SIZE, 1000), down(502..507))), [(500, 10.0, 50.0)]);
    let fine = FlowSpec { min_dip: Some(Duration::from_millis(1)), ..soak(SIZE, 1000) };
    let run = measure(fine, down(502..507));
    assert_eq!((extremes(&run)[0], dips(&run)[0].0, dips(&run)[0].1), (0.0, 502, 5.0));
}

#[test]
fn an_outage_at_either_end_of_the_window_is_a_dip() {
    assert_eq!(dips(&measure(soak(SIZE, 1000), down(0..200))), [(0, 210.0, 4.8)]);
    let run = measure(soak(SIZE, 1000), down(900..1500));
    assert_eq!((dips(&run), run.dips[0].lasted_to_the_end), (vec![(900, 600.0, 0.0)], true));
}

#[test]
fn a_brief_fall_at_the_end_of_a_flow_that_was_stopped_is_no_dip() {
    // Each stretch is so many cells of 10 ms at that rate. It gives the worst interval, and the number of dips.
    let fold = |stretches: &[(usize, f64)], was_stopped| {
        let (clock, mut events) = (Clock::scripted(Box::leak(Box::default())), Vec::new());
        let mut series = Series::new(&soak(SIZE, 9000), 0.0, clock, Timestamp::from_unix(Duration::ZERO));
        for (gbps, number) in stretches.iter().flat_map(|(cells, gbps)| vec![*gbps; *cells]).zip(0..) {
            let (start, end) = (number * 10 * MS, (number + 1) * 10 * MS);
            series.add(Cell { number, start, end, messages: 20.0 * gbps, starved: 0 }, &mut events);
        }
        let worst = series.finish(was_stopped, &mut events).0.unwrap().worst_gbps;
        (tenths(worst), events.iter().filter(|event| matches!(event, Event::Dip(_))).count())
    };
    for cells in [1, 4, 90] {
        let ending = [(100, 100.0), (cells, 60.0)];
        assert_eq!([true, false].map(|was_stopped| fold(&ending, was_stopped)), [(100.0, 0), (60.0, 1)]);
    }
    assert_eq!(fold(&[(100, 100.0), (110, 60.0)], true), (60.0, 1));
    assert_eq!(fold(&[(100, 100.0), (1, 60.0), (1, 100.0), (1, 0.0)], true), (60.0, 1));
}

#[test]
fn a_backlog_that_was_polled_only_in_part_is_not_counted() {
    let finish = |found_all| {
        let script: &Script = Box::leak(Box::default());
        let mut watch = Stopwatch::new(Clock::scripted(script), 0, false);
        let mut meter = Meter::new(Shape { burst: 1, ..Shape::default() }, None);
        meter.begin(Count::default(), 128, &watch);
        meter.open(0);
        for (time, total) in [(50 * US, 10), (690 * US, 42)] {
            script.now.store(time, Relaxed);
            watch.read();
            meter.look(&watch, total, 128, || false);
        }
        let report = meter.finish(found_all);
        (report.window.unwrap(), report.messages)
    };
    assert_eq!([false, true].map(finish), [(0..50 * US, 10.0), (0..690 * US, 42.0)]);
}

#[test]
fn only_the_user_and_the_peer_stop_a_flow() {
    let after = |code| {
        let stop = StopSignal::default();
        assert!(!stop.was_stopped());
        stop.fail(&Failure::new(code, "it ended").into());
        stop.was_stopped()
    };
    let codes = [Code::Interrupted, Code::PeerLost, Code::Timeout, Code::Completion];
    assert_eq!(codes.map(after), [true, true, false, false]);
}

#[test]
fn an_outage_that_outlasts_the_timeout_fails_the_flow() {
    let outcome = |link| ScriptedFlow::new(spec(SIZE, 1000), Link { poll: 50 * US, ..link }).measure();
    assert_eq!(outcome(down(100..10_200)).err().map(|error| Failure::of(&error).code), Some(Code::Timeout));
    assert!(outcome(down(100..10_000)).is_ok() && outcome(away(100..30_000)).is_ok());
}

#[test]
fn time_off_the_cpu_lowers_the_rate_and_is_no_dip() {
    for leaves_after_poll in [false, true] {
        // What was in flight when the thread left still crosses the link.
        for (size, signal_every, expected) in [(SIZE / 5, 5, 80.0), (SIZE, 1, 80.0), (20 * SIZE, 1, 80.2)] {
            let spec = tuned(soak(size, 1000), 20, 1, signal_every);
            let run = measure(spec, Link { leaves_after_poll, ..away(300..500) });
            let (sent, case) = (run.throughput, format!("{size} {leaves_after_poll}"));
            assert_eq!((tenths(sent.gbps(size)), sent.starved_seconds), (expected, 0.2), "{case}");
            // The last of the 100 large messages of the interval before completes just as the thread leaves.
            let worst = if size == 20 * SIZE { 99.0 } else { 100.0 };
            assert_eq!((dips(&run), extremes(&run)[1].round()), (vec![], worst), "{case}");
        }
    }
}

#[test]
fn a_thread_that_leaves_again_while_it_catches_up_makes_no_peak_and_no_dip() {
    // The backlog takes four polls, and the thread leaves in each of them in turn.
    for (leaves_after_poll, polls) in [false, true].into_iter().flat_map(|after| (0..7).map(move |it| (after, it))) {
        let absences = vec![300 * MS..400 * MS, 400 * MS + polls * 5 * US..430 * MS];
        let run = measure(tuned(soak(20 * SIZE, 1000), 100, 1, 1), Link { absences, leaves_after_poll, ..link() });
        assert_eq!((extremes(&run)[2].round(), dips(&run)), (100.0, vec![]), "{leaves_after_poll} {polls}");
    }
}

#[test]
fn a_thread_that_leaves_in_every_turn_ends_on_time_and_still_sees_an_outage() {
    let absences = Vec::from_iter((0..2000).map(|turn| turn * 500 * US..(turn + 1) * 500 * US));
    let run = measure(tuned(soak(SIZE, 600), 400, 1, 20), Link { absences, ..down(300..400) });
    // What completed in the last turn before the outage is seen just inside it.
    assert_eq!(Vec::from_iter(points(&run).into_iter().map(f64::round)), [100.0, 100.0, 100.0, 1.0, 100.0, 100.0]);
    assert_eq!(run.window.end / (10 * MS), 60);
}

#[test]
fn time_off_the_cpu_while_the_queues_are_first_filled_is_recorded() {
    let spec = FlowSpec { qps: 4, ..tuned(soak(SIZE, 1000), 20, 1, 1) };
    let run = measure(spec, Link { leaves_between_posts: true, ..away(0..200) });
    let sent = run.throughput;
    assert_eq!((tenths(sent.gbps(SIZE)), sent.starved_seconds, dips(&run)), (80.0, 0.2, vec![]));
}

#[test]
fn time_off_the_cpu_costs_nothing_while_the_queue_lasts() {
    let run = measure(soak(1_250_000, 1000), away(300..303));
    assert_eq!((run.throughput.gbps(1_250_000), extremes(&run)), (100.0, [100.0; 3]));
    assert_eq!((run.throughput.off_cpu_seconds, run.throughput.starved_seconds), (0.003, 0.0));
}

#[test]
fn the_threads_of_a_flow_make_one_series_over_one_window() {
    for (qps, threads) in [(2, 2), (4, 2), (4, 4)] {
        let link = Link { poll: US, ..down(300..500) };
        let run = measure(FlowSpec { qps, threads, ..soak(1_250_000, 1000) }, link);
        assert_eq!((run.window.clone(), tenths(run.throughput.gbps(1_250_000))), (0..SECOND, 80.0), "{qps} {threads}");
        assert_eq!(Vec::from_iter(dips(&run).iter().map(|dip| (dip.0, dip.1))), [(300, 200.0)], "{qps} {threads}");
        let rounded = Vec::from_iter(points(&run).into_iter().map(f64::round));
        assert_eq!(rounded, [100.0, 100.0, 100.0, 0.0, 0.0, 100.0, 100.0, 100.0, 100.0, 100.0], "{qps} {threads}");
    }
}

#[test]
fn the_threads_of_a_flow_on_a_long_link_make_no_dip_at_its_ends() {
    let spec = FlowSpec { qps: 2, threads: 2, ..soak(1_250_000, 1000) };
    let run = measure(spec, Link { poll: US, delay: 5 * MS, ..link() });
    assert_eq!((tenths(run.throughput.gbps(1_250_000)), dips(&run)), (100.0, vec![]));
}

#[test]
fn a_soak_of_a_day_finds_the_dips_that_one_of_a_minute_finds() {
    for (seconds, kept_points) in [(60, 120), (86_400, 86_400)] {
        let [first, second] = [20, 10].map(|before| (seconds - before) * SECOND);
        let link = Link { poll: 5 * MS, outages: vec![first..first + SECOND, second..second + 30 * MS], ..link() };
        let spec = FlowSpec { interval: Some(Duration::from_millis(500)), ..spec(3_125_000, seconds * 1000) };
        let run = measure(spec, link);
        // Polls are 5 ms apart here, so each dip takes in the interval in which the link comes back.
        let expected = [(u128::from(first / MS), 1010.0, 1.0), (u128::from(second / MS), 40.0, 25.0)];
        assert_eq!((dips(&run), extremes(&run)), (expected.into(), [0.0, 0.0, 100.0]));
        assert_eq!((run.throughput.intervals.unwrap().seconds, run.history.series.len()), (0.01, kept_points));
    }
}

/// Up to three times within the first 100 ms, in order.
fn spells() -> impl Strategy<Value = Vec<Range<u64>>> {
    let spell = |(place, (start, length)): (usize, (u64, u64))| {
        let start = (place as u64 * 33_000 + start) * US;
        start..start + length * US
    };
    let all = move |spells: Vec<_>| spells.into_iter().enumerate().map(spell).collect();
    prop::collection::vec((0..13_000u64, 1..20_000u64), 0..4).prop_map(all)
}

/// Up to 40 absences of up to 20 ms, most of which come within a few polls of the one before.
fn crowded_cpu() -> impl Strategy<Value = Vec<Range<u64>>> {
    let spell = (prop_oneof![3 => 0..20u64, 1 => 0..30_000u64], 200..20_000u64);
    prop::collection::vec(spell, 1..40).prop_map(|spells| {
        let place = |end: &mut u64, (after, length)| {
            let start = *end + after * US;
            *end = start + length * US;
            Some(start..*end)
        };
        spells.into_iter().scan(0, place).collect()
    })
}

prop_compose! {
    fn any_link()(outages in spells(), absences in spells(), flags: [bool; 2], delays in [0..3u32, 0..3u32]) -> Link {
        let [delay, first_queue_lag] = delays.map(|power| (100u64.pow(power) - 1) * US / 4);
        let [leaves_after_poll, reposts] = flags;
        Link { outages, absences, delay, first_queue_lag, leaves_after_poll, reposts, poll: 2 * US, ..link() }
    }
}

prop_compose! {
    fn any_spec()(
        size in prop::sample::select(&[1250, SIZE, 1_250_000, 250_000_000][..]),
        (depth, batch, signal_every) in (1..70u32, prop::option::of(1..9u32), prop::option::of(1..9u32)),
        (qps, threads) in (1..8u32, 1..3u32),
        count in prop::option::of(1..200u64),
        rate in prop::option::weighted(0.2, 100.0..1e6),
    ) -> FlowSpec {
        let (spec, tuning) = (spec(size, 100), Tuning { depth: Some(depth), batch, signal_every, ..Tuning::default() });
        let length = count.map_or(spec.length, |count| Length::Count(count.min(1 + 1_000_000_000 / size)));
        FlowSpec { qps, threads: threads.min(qps), tuning, length, rate, ..spec }
    }
}

proptest! {
    /// The verbs layer posts without asking whether a queue has room.
    #[test]
    fn no_queue_pair_has_more_than_its_depth_in_flight(spec in any_spec(), link in any_link()) {
        prop_assume!(spec.check().is_ok());
        let mut flow = ScriptedFlow::new(spec, link);
        let run = flow.measure().unwrap();
        prop_assert!(flow.most_in_flight() <= spec.depth().into());
        if let Length::Count(count) = spec.length {
            prop_assert_eq!((run.posted.iter().sum::<u64>(), run.throughput.messages), (count, count as f64));
        }
    }

    #[test]
    fn a_crowded_cpu_makes_no_peak_and_no_dip(
        absences in crowded_cpu(),
        leaves_after_poll: bool,
        size in prop::sample::select(&[SIZE / 10, SIZE, 4 * SIZE, 20 * SIZE][..]),
        (qps, threads) in (1..5u32, 1..3u32),
        delay in prop::sample::select(&[0, 500 * US][..]),
    ) {
        let spec = FlowSpec { qps, threads: threads.min(qps), interval: Some(Duration::from_millis(10)), ..spec(size, 500) };
        let run = measure(spec, Link { absences, leaves_after_poll, delay, ..link() });
        // A point of several threads may peak while one of them is held up, and is then marked.
        let points = run.history.series.iter().filter(|point| spec.threads == 1 || !point.held_up);
        let best = points.map(|point| point.gbps).fold(run.throughput.intervals.unwrap().best_gbps, f64::max);
        prop_assert!(best <= 110.0 && run.dips.is_empty(), "{best} {:?}", dips(&run));
    }

    #[test]
    fn the_mean_lies_between_the_worst_interval_and_the_best(spec in any_spec(), link in any_link()) {
        let spec = FlowSpec { size: spec.size.min(SIZE), length: Length::Time(Duration::from_millis(100)), ..spec };
        prop_assume!(spec.check().is_ok());
        let sent = measure(spec, link).throughput;
        let mean = sent.gbps(spec.size);
        prop_assume!(sent.intervals.is_some());
        let (intervals, rounding) = (sent.intervals.unwrap(), mean * 1e-12);
        prop_assert!((intervals.worst_gbps - rounding..=intervals.best_gbps + rounding).contains(&mean), "{sent:?}");
    }
}
