//! Two ends on two threads, with software cards and a loopback socket between them.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use bareverbs_model::{Fabric, Model};
use clap::FromArgMatches;

use crate::cards::Card;
use crate::link::Link;
use crate::site::{self, Site};

/// Long enough for a busy machine. No test waits it out.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub fn parse<A: clap::Args + FromArgMatches>(flags: &str) -> A {
    let command = A::augment_args(clap::Command::new("test").no_binary_name(true));
    A::from_arg_matches(&command.try_get_matches_from(flags.split_whitespace()).unwrap()).unwrap()
}

/// Two cards on one fabric.
pub fn sites(model: Model, places: [&site::Args; 2]) -> [Site<'_>; 2] {
    let fabric = Fabric::new();
    places.map(|place| Site::new(Card::build(&fabric, model).unwrap(), 1, place).unwrap())
}

/// Both ends of a connection.
pub fn sockets() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0)
}

pub fn link(socket: TcpStream) -> Link {
    Link::new(socket, PATIENCE).unwrap()
}

/// Runs each on its own thread, with its end of a connection.
pub fn together<A: Send, B>(
    a: impl FnOnce(TcpStream) -> A + Send,
    b: impl FnOnce(TcpStream) -> B,
) -> (A, B) {
    let (a_socket, b_socket) = sockets();
    thread::scope(|scope| {
        let a = scope.spawn(|| a(a_socket));
        let b = b(b_socket);
        (a.join().unwrap(), b)
    })
}

#[track_caller]
pub fn assert_fails<T>(outcome: Result<T>, cause: &str) {
    let error = format!("{:#}", outcome.err().unwrap_or_else(|| panic!("expected {cause:?}")));
    assert!(error.contains(cause), "expected {cause:?} in {error:?}");
}
