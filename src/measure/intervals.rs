//! A window's progress on a grid of time, in memory of a fixed size.

/// When a window outgrows this many marks, every other one is dropped and the grid is twice as wide.
const MARKS: usize = 8192;

/// One thread's progress. Times are ticks since the window opened, which all threads share.
pub struct Timeline {
    width: u64,
    /// The messages completed by each multiple of the width.
    marks: Vec<f64>,
    next_mark: u64,
    last_time: u64,
    last_total: u64,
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
        Self { width, marks: Vec::with_capacity(MARKS), next_mark: width, last_time: 0, last_total: 0 }
    }

    /// Completions are spread over the time since the last ones: a poller that was late is no stall of the link.
    #[inline]
    pub fn advance(&mut self, time: u64, total: u64) {
        while self.next_mark <= time {
            let share = (self.next_mark - self.last_time) as f64 / (time - self.last_time) as f64;
            self.marks.push(self.last_total as f64 + share * (total - self.last_total) as f64);
            if self.marks.len() == MARKS {
                (0..MARKS / 2).for_each(|at| self.marks[at] = self.marks[2 * at + 1]);
                self.marks.truncate(MARKS / 2);
                self.width *= 2;
            }
            self.next_mark = (self.marks.len() as u64 + 1) * self.width;
        }
        (self.last_time, self.last_total) = (time, total);
    }

    /// Ends the window at an earlier point, which the marks have passed.
    pub fn cut(&mut self, time: u64, total: u64) {
        (self.last_time, self.last_total) = (time, total);
    }

    pub fn total(&self) -> u64 {
        self.last_total
    }

    pub fn end(&self) -> u64 {
        self.last_time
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

/// Over intervals that average at least `least` messages. The last takes in the window's remainder.
pub fn extremes(threads: &[Timeline], least: u64) -> Option<Extremes> {
    let grid = threads.iter().map(|it| it.width).max()?;
    let end = threads.iter().map(Timeline::end).max()?;
    let total = threads.iter().map(Timeline::total).sum::<u64>();
    let width = ((end as f64 * least as f64 / total as f64) as u64).max(1).checked_next_multiple_of(grid)?;
    let count = Some(end / width).filter(|count| *count >= 3)?;
    let by = |time| threads.iter().map(|thread| thread.at(time)).sum::<f64>();
    let rates = (1..=count).map(|interval| {
        let (from, to) = ((interval - 1) * width, if interval == count { end } else { interval * width });
        (by(to) - by(from)) / (to - from) as f64
    });
    let (worst, best) = rates.fold((f64::INFINITY, 0.0), |(worst, best), rate| (rate.min(worst), rate.max(best)));
    Some(Extremes { worst, best, width })
}

#[cfg(test)]
mod tests {
    use super::*;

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
