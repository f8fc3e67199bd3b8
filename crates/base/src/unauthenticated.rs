//! Clients that have not authenticated yet. Each is greeted on a thread of its own, so that none blocks another.

use std::collections::VecDeque;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard, Weak, mpsc};
use std::thread;

use anyhow::Result;

use crate::{net, spawn};

/// When one more client connects, the one that has waited longest is dropped.
const MOST_WAITING: usize = 128;

#[derive(Default)]
pub struct UnauthenticatedClients(Mutex<VecDeque<Weak<TcpStream>>>);

impl UnauthenticatedClients {
    fn waiting(&self) -> MutexGuard<'_, VecDeque<Weak<TcpStream>>> {
        self.0.lock().expect("no holder panics")
    }

    /// Starts `greet` for a new client.
    pub fn receive(&self, socket: TcpStream, greet: impl FnOnce(Arc<TcpStream>) + Send + 'static) -> Result<()> {
        let socket = Arc::new(socket);
        let mut waiting = self.waiting();
        waiting.retain(|client| client.strong_count() > 0);
        if waiting.len() == MOST_WAITING
            && let Some(oldest) = waiting.pop_front().and_then(|oldest| oldest.upgrade())
        {
            let _ = oldest.shutdown(Shutdown::Both);
        }
        waiting.push_back(Arc::downgrade(&socket));
        drop(waiting);
        thread::Builder::new().stack_size(256 << 10).spawn(move || greet(socket)).map(drop).map_err(spawn::no_thread)
    }

    /// This client has authenticated, and is never dropped for another.
    pub fn admit(&self, socket: &Arc<TcpStream>) {
        self.waiting().retain(|client| client.as_ptr() != Arc::as_ptr(socket));
    }
}

/// The first client for which `greet` returns a value. `None` if it is time to give up first.
pub fn first_to_authenticate<T: Send + 'static>(
    listener: &TcpListener,
    greet: impl Fn(&TcpStream, SocketAddr) -> Option<T> + Clone + Send + 'static,
    mut give_up: impl FnMut() -> bool,
) -> Option<(TcpStream, T)> {
    let clients = UnauthenticatedClients::default();
    let (sender, passed) = mpsc::channel();
    while !give_up() {
        if let Some((socket, address)) = net::accept(listener) {
            let (greet, sender) = (greet.clone(), sender.clone());
            // A client that gets no thread is turned away, and the wait goes on.
            let _ = clients.receive(socket, move |socket| {
                let _ =
                    greet(&socket, address).and_then(|outcome| sender.send((socket.try_clone().ok()?, outcome)).ok());
            });
            // Most greetings end within this time, which saves waiting for another connection first.
            if let Ok(first) = passed.recv_timeout(std::time::Duration::from_millis(2)) {
                return Some(first);
            }
        }
        if let Ok(first) = passed.try_recv() {
            return Some(first);
        }
    }
    None
}
