//! How a control connection opens: the magic, the protocol's version, and the proof of the token.
//!
//! The client sends the magic and a hello; the server answers alike, with a challenge if it has a token; the client
//! sends its proof; the server says whether it is admitted. The token itself never crosses the wire.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::ffi::OsStringExt;
use std::time::{Duration, Instant};

use anyhow::Result;
use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use super::capability::{Capability, PeerInfo};
use super::frame;
use crate::failure::{Failure, fail, failure};
use crate::interrupt;
use crate::net::Deadline;
use crate::plan::units::show_duration;

pub const TOKEN_VARIABLE: &str = "RDMA_GPU_BENCH_TOKEN";
/// A caller that has not proved itself gets this long for the whole greeting, and frames of at most this size.
pub const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_FRAME: u32 = 4096;
const MAGIC: [u8; 8] = *b"RDMAGPUB";
const VERSIONS: (u32, u32) = (1, 1);

#[derive(Serialize, Deserialize)]
struct Hello {
    /// The lowest and the highest version of the protocol that the sender speaks.
    versions: (u32, u32),
    tool: String,
    /// Optional parts of the protocol. An end ignores those that it does not know.
    capabilities: Vec<String>,
    challenge: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Proof {
    /// HMAC-SHA256 of the magic and the challenge under the token, in hexadecimal.
    proof: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Admission {
    refusal: Option<Failure>,
}

#[derive(Clone)]
pub struct Token(Vec<u8>);

impl Token {
    /// An empty one is refused: a script that meant to set it would otherwise leave the server open.
    pub fn from_environment() -> Result<Option<Self>> {
        match std::env::var_os(TOKEN_VARIABLE) {
            Some(token) if token.is_empty() => fail!(Usage, "{TOKEN_VARIABLE} is empty; give it a secret, or unset it"),
            token => Ok(token.map(|token| Self(token.into_vec()))),
        }
    }

    pub fn new(secret: &[u8]) -> Self {
        Self(secret.into())
    }

    fn sign(&self, challenge: &str) -> Hmac<Sha256> {
        let mac = Hmac::<Sha256>::new_from_slice(&self.0).expect("HMAC takes a key of any length");
        mac.chain_update(MAGIC).chain_update(challenge)
    }
}

fn say_hello(mut socket: &TcpStream, challenge: Option<String>) -> io::Result<()> {
    let hello = Hello {
        versions: VERSIONS,
        tool: env!("CARGO_PKG_VERSION").into(),
        capabilities: Capability::announced(),
        challenge,
    };
    socket.write_all(&[&MAGIC[..], &frame::encode(&hello)].concat())
}

fn hear_hello(from: &mut Deadline) -> io::Result<Hello> {
    let mut magic = [0; MAGIC.len()];
    from.read_exact(&mut magic)?;
    if magic != MAGIC {
        return Err(io::Error::new(ErrorKind::InvalidData, "its first bytes are not this tool's"));
    }
    frame::read(from, MAX_FRAME)
}

/// What the peer has, if the two ends have a version of the protocol in common.
fn agree(Hello { versions: (low, high), tool, capabilities, .. }: &Hello) -> Result<PeerInfo> {
    if *low > VERSIONS.1 || *high < VERSIONS.0 {
        let (ours, (our_low, our_high)) = (env!("CARGO_PKG_VERSION"), VERSIONS);
        fail!(
            Protocol,
            "the peer is version {tool} and speaks protocol {low} to {high}; this is version {ours} and speaks \
             {our_low} to {our_high}. Upgrade the older one"
        );
    }
    Ok(PeerInfo::new(tool.clone(), capabilities))
}

/// The client's part.
pub fn introduce(socket: &TcpStream, token: Option<&Token>, timeout: Duration) -> Result<PeerInfo> {
    let mut from = Deadline::after(timeout, socket);
    let broken = |error: io::Error| match (interrupt::check(), error.kind()) {
        (Err(interrupted), _) => interrupted,
        (_, ErrorKind::InvalidData) => {
            failure!(Protocol, "what answers is not an rdma-gpu-bench server ({error}); check --port")
        }
        (_, ErrorKind::TimedOut) => {
            failure!(
                Connect,
                "the server did not answer within {}; it is frozen, or another program has this --port",
                show_duration(timeout)
            )
        }
        _ => failure!(Connect, "the server closed the connection while greeting; see its output, and check --port"),
    };
    say_hello(socket, None).map_err(broken)?;
    let hello = hear_hello(&mut from).map_err(broken)?;
    let server = agree(&hello)?;
    let proof = token
        .zip(hello.challenge)
        .map(|(token, challenge)| hex::encode(token.sign(&challenge).finalize().into_bytes()));
    frame::write(socket, &Proof { proof }).map_err(broken)?;
    match frame::read(&mut from, MAX_FRAME).map_err(broken)? {
        Admission { refusal: None } => Ok(server),
        Admission { refusal: Some(refusal) } => Err(refusal.of_peer("server").into()),
    }
}

/// The server's part. `slot` is asked once the client has proved itself. `None` is a caller that said nothing at all.
pub fn admit<S>(
    socket: &TcpStream,
    token: Option<&Token>,
    slot: impl FnOnce() -> Result<S>,
) -> Result<Option<(S, PeerInfo)>> {
    socket.set_nodelay(true)?;
    socket.set_write_timeout(Some(TIMEOUT))?;
    let mut from = Deadline { socket, deadline: Instant::now() + TIMEOUT, interruptible: false };
    let hello = match hear_hello(&mut from) {
        Err(error) if error.kind() == ErrorKind::InvalidData => {
            fail!(Protocol, "it is not an rdma-gpu-bench client ({error})")
        }
        Err(_) => return Ok(None),
        Ok(hello) => hello,
    };
    let mut nonce = [0; 32];
    getrandom::fill(&mut nonce)?;
    let challenge = hex::encode(nonce);
    say_hello(socket, token.map(|_| challenge.clone()))?;
    let client = agree(&hello)?;
    let Proof { proof } = frame::read(&mut from, MAX_FRAME)?;
    let proves = |token: &Token, proof: &str| {
        hex::decode(proof).is_ok_and(|proof| token.sign(&challenge).verify_slice(&proof).is_ok())
    };
    let outcome = match (token, proof) {
        (Some(_), None) => Err(failure!(Token, "a token is required; set {TOKEN_VARIABLE} to the server's secret")),
        (Some(token), Some(proof)) if !proves(token, &proof) => {
            Err(failure!(Token, "wrong token; set {TOKEN_VARIABLE} to the server's secret"))
        }
        _ => slot(),
    };
    frame::write(socket, &Admission { refusal: outcome.as_ref().err().map(Failure::of) })?;
    Ok(Some((outcome?, client)))
}

/// Turns callers away until one proves the token. `None` if it is time to give up first.
pub fn admit_first(listener: &TcpListener, token: &Token, give_up: impl Fn() -> bool) -> Option<TcpStream> {
    let token = token.clone();
    let greet = move |socket: &TcpStream, _| admit(socket, Some(&token), || Ok(())).ok()?;
    crate::strangers::first_to_pass(listener, greet, give_up).map(|(socket, _)| socket)
}
