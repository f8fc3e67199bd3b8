//! A go-between on loopback for one control connection, which keeps what each side said and can cut the line.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread::{self, JoinHandle};

pub const MAGIC: &[u8; 8] = b"RDMAGPUB";

pub struct Relay {
    pub port: u16,
    thread: JoinHandle<[Vec<u8>; 2]>,
}

#[derive(Clone, Copy, Debug)]
pub enum Cut {
    Never,
    /// Both connections close once the client has said this.
    Closed(&'static str),
    /// Both stay open, and nothing more gets through.
    Silent(&'static str),
}

impl Relay {
    pub fn to(server_port: u16) -> Self {
        Self::cut(server_port, Cut::Never)
    }

    pub fn cut(server_port: u16, cut: Cut) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let thread = thread::spawn(move || {
            let (client, server) =
                (listener.accept().unwrap().0, TcpStream::connect(("127.0.0.1", server_port)).unwrap());
            let is_cut = std::sync::atomic::AtomicBool::new(false);
            let carry = |mut from: &TcpStream, mut to: &TcpStream, cut: Cut| {
                let (mut heard, mut piece) = (Vec::new(), [0; 4096]);
                to.set_nodelay(true).unwrap();
                while let Ok(count @ 1..) = from.read(&mut piece) {
                    heard.extend(&piece[..count]);
                    match cut {
                        Cut::Closed(word) if String::from_utf8_lossy(&heard).contains(word) => {
                            [from, to].iter().for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
                        }
                        Cut::Silent(word) if String::from_utf8_lossy(&heard).contains(word) => {
                            is_cut.store(true, std::sync::atomic::Ordering::SeqCst);
                        }
                        _ if is_cut.load(std::sync::atomic::Ordering::SeqCst) => {}
                        _ => drop(to.write_all(&piece[..count])),
                    }
                }
                if !is_cut.load(std::sync::atomic::Ordering::SeqCst) {
                    let _ = to.shutdown(Shutdown::Write);
                }
                heard
            };
            thread::scope(|scope| {
                let answers = scope.spawn(|| carry(&server, &client, Cut::Never));
                [carry(&client, &server, cut), answers.join().unwrap()]
            })
        });
        Self { port, thread }
    }

    /// Waits until both sides have closed, and gives what the client and the server said.
    pub fn finish(self) -> [Vec<u8>; 2] {
        self.thread.join().unwrap()
    }
}

/// The first bytes of a peer of this release, which speaks this version of the protocol.
pub fn hello(protocol: u32, release: &str) -> Vec<u8> {
    let hello = serde_json::json!({"versions": [protocol, protocol], "tool": release, "capabilities": []});
    [&MAGIC[..], &frame(&hello)].concat()
}

/// A control message as it is on the wire.
pub fn frame(message: &serde_json::Value) -> Vec<u8> {
    let body = message.to_string();
    [&(body.len() as u32).to_be_bytes()[..], body.as_bytes()].concat()
}

pub fn read_frame(mut from: impl Read) -> Option<serde_json::Value> {
    let mut length = [0; 4];
    from.read_exact(&mut length).ok()?;
    let mut body = vec![0; u32::from_be_bytes(length) as usize];
    from.read_exact(&mut body).ok()?;
    serde_json::from_slice(&body).ok()
}
