//! What a thread that calls a vendor's library is doing. Those calls have no deadline, so another thread reads this to
//! tell slow work from stuck work.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use base::interrupt;
use serde::{Deserialize, Serialize};

pub struct Activity(Mutex<(Position, Instant)>);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Position {
    /// As in "copying 16M from cuda:0 to cuda:1".
    pub subject: String,
    /// Which of its task's items that is.
    pub item: Option<usize>,
    /// How many steps of its task it has taken. Ranks of one collective take the same steps.
    pub steps: u64,
    /// How long it has been past the time that its step should take.
    pub overdue: Duration,
}

impl Default for Activity {
    fn default() -> Self {
        Self(Mutex::new((Position::default(), Instant::now())))
    }
}

impl Activity {
    fn lock(&self) -> MutexGuard<'_, (Position, Instant)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts a task.
    pub fn reset(&self) {
        *self.lock() = (Position::default(), Instant::now());
    }

    pub fn begin(&self, subject: impl Into<String>, item: Option<usize>) {
        let position = &mut self.lock().0;
        (position.subject, position.item) = (subject.into(), item);
    }

    /// It fails once the process has been told to end.
    pub fn step(&self) -> Result<()> {
        self.step_of(Duration::ZERO)
    }

    /// Begins a step that should take `time`.
    pub fn step_of(&self, time: Duration) -> Result<()> {
        let (position, due) = &mut *self.lock();
        (position.steps, *due) = (position.steps + 1, Instant::now() + time);
        interrupt::check()
    }

    pub fn position(&self) -> Position {
        let (position, due) = &*self.lock();
        Position { overdue: due.elapsed(), ..position.clone() }
    }
}
