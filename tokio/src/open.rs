//! From an address to the card that leads there.

use std::future::pending;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use bareverbs::Device;
use bareverbs::connect::Address;
use tokio::runtime::{self, Handle};

use crate::engine::Engine;
use crate::{Config, Rdma};

/// A runtime, a card's name and a port.
type Key = (runtime::Id, String, u8);

static OPEN: Mutex<Vec<(Key, Weak<Engine>)>> = Mutex::new(Vec::new());

pub async fn resolve(text: String) -> io::Result<Address> {
    if let Ok(address) = text.parse() {
        return Ok(address);
    }
    let unknown = |why: &dyn ToString, kind| {
        io::Error::new(
            kind,
            format!("cannot find {text:?}, which should be a host and a port: {}", why.to_string()),
        )
    };
    let found = tokio::net::lookup_host(text.trim())
        .await
        .map_err(|error| unknown(&error, error.kind()))?;
    // Servers mostly listen on IPv4.
    let found = found.min_by_key(SocketAddr::is_ipv6);
    found.map(Address::from).ok_or_else(|| unknown(&"it has no address", ErrorKind::NotFound))
}

pub async fn shared_by_runtime(address: Address) -> io::Result<Rdma> {
    tokio::task::spawn_blocking(move || {
        #[cfg(feature = "shared")]
        if bareverbs_model::shared::is_present() {
            return find_or_open("", 1, || {
                bareverbs_model::shared::open().map_err(io::Error::other)
            });
        }
        let (card, port) =
            bareverbs_linux::card_for(address).map_err(|error| unopened(address, error))?;
        find_or_open(card.name(), port, || {
            bareverbs_linux::open(card.name()).map_err(|error| unopened(address, error))
        })
    })
    .await?
}

fn unopened(address: Address, error: bareverbs_linux::Error) -> io::Error {
    let kind = io::Error::from_raw_os_error(error.errno()).kind();
    io::Error::new(
        kind,
        format!(
            "found no card for {address}: {error}. With no card, start the program under `bareverbs run`"
        ),
    )
}

fn find_or_open(
    name: &str,
    port: u8,
    open: impl FnOnce() -> io::Result<Device>,
) -> io::Result<Rdma> {
    let (key, all) = (
        (Handle::current().id(), name.into(), port),
        &mut *OPEN.lock().unwrap_or_else(PoisonError::into_inner),
    );
    all.retain(|(_, engine)| engine.strong_count() != 0);
    if let Some(engine) = all.iter().find(|it| it.0 == key).and_then(|it| it.1.upgrade()) {
        return Ok(Rdma(engine));
    }
    let rdma = Rdma::with(&open()?, Config::new().port(port))?;
    all.push((key, Arc::downgrade(&rdma.0)));
    let kept = rdma.clone();
    tokio::spawn(async move { (pending::<()>().await, drop(kept)) });
    Ok(rdma)
}
