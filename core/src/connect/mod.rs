//! Connecting by address: the RDMA connection manager.
//!
//! A server [listens](Device::listen), and a client [connects](Device::connect) to its [`Address`].
//! Each gives a queue pair, with its first receives posted, and a few bytes for the other. The peer
//! may be any program that uses librdmacm. Under Linux's driver the kernel does the work, and
//! elsewhere [`Device::service`] and the waits do.
//!
#![doc = crate::verbs::example!(domains)]
//! use bareverbs::connect::{Config, State};
//!
//! let address = (peer.routable_gid(1)?.gid, 7471);
//! let mut listener = peer.listen(address, Config::new())?;
//!
//! let qp = pd.create_qp(&cq, &cq, QpConfig::reliable())?;
//! let mut connecting = device.connect(&qp, address, b"hello")?;
//!
//! let incoming = listener.wait(timeout)?;
//! assert!(incoming.data().starts_with(b"hello"));
//! let served = peer_pd.create_qp(&peer_cq, &peer_cq, QpConfig::reliable())?;
//! let mut accepting = incoming.accept(&served, b"welcome")?;
//!
//! let (client, server) = (connecting.wait(timeout)?, accepting.wait(timeout)?);
//! assert!(client.data().starts_with(b"welcome"));
//!
//! drop(client);
//! server.wait_until_closed(timeout)?;
//! assert_eq!((server.state()?, served.state()?), (State::Closed, QpState::Error));
//! # Ok::<(), Error>(())
//! ```
//!
//! # Private data
//!
//! The messages carry no length, so data arrives padded with zeros to these sizes. More is refused.
//!
//! | | Request | Accept | Reject |
//! |---|---|---|---|
//! | A connection | 56 | 196 | 148 |
//! | A datagram service | 180 | 136 | 136 |

mod listener;
mod outcomes;
mod own;
mod pending;

pub use listener::{Incoming, Listener};
pub use outcomes::{Connection, Membership, Service, State};
use pending::Attempt;
pub use pending::Pending;

use crate::backend::manager::{GROUP_QKEY, Manager, Purpose, Step, check_data};
pub use crate::types::connection::{Address, Config, Counters, Refusal};
use crate::{
    Attribute, Datagram, Device, Error, Features, QpControl, Quantity, Reliable, Result, Transport,
};

/// The Q_Key of multicast groups, and the one that librdmacm's datagram programs have.
pub const QKEY: u32 = GROUP_QKEY;

fn check_config(config: &Config) -> Result<()> {
    Quantity::Backlog.within(config.backlog, 1, Config::MAX_BACKLOG)?;
    let ranges = [
        (Attribute::Timeout, config.timeout, 31),
        (Attribute::RnrTimer, config.rnr_timer, 31),
        (Attribute::Retries, config.retries, 7),
        (Attribute::RnrRetries, config.rnr_retries, 7),
    ];
    ranges.into_iter().try_for_each(|(attribute, asked, limit)| match u32::from(asked) {
        asked if asked > limit => Err(Error::AttributeTooLarge { attribute, asked, limit }),
        _ => Ok(()),
    })
}

impl Device {
    /// Listens for connections. The address may be unspecified, such as `0.0.0.0` or, for both
    /// versions of IP, `[::]`. A port of zero takes a free one.
    pub fn listen(&self, address: impl Into<Address>, config: Config) -> Result<Listener> {
        Listener::new(self, Purpose::Connection, address.into(), config)
    }

    /// Listens for peers that want to [find](Self::find) a datagram QP.
    pub fn listen_datagram(
        &self,
        address: impl Into<Address>,
        config: Config,
    ) -> Result<Listener<Datagram>> {
        Listener::new(self, Purpose::Service, address.into(), config)
    }

    /// Starts connecting a QP that is new or has been reset.
    pub fn connect(
        &self,
        qp: &QpControl<Reliable>,
        address: impl Into<Address>,
        data: &[u8],
    ) -> Result<Pending<Connection>> {
        self.connect_with(qp, address, data, Config::new())
    }

    /// Does as [`connect`](Self::connect), but with other choices than the defaults.
    pub fn connect_with(
        &self,
        qp: &QpControl<Reliable>,
        address: impl Into<Address>,
        data: &[u8],
        config: Config,
    ) -> Result<Pending<Connection>> {
        let attempt = self.attempt(Purpose::Connection, qp, address.into(), data, &config)?;
        Ok(Pending::new(attempt, "the peer to accept", Connection::new))
    }

    /// Starts asking a datagram service for its QP, and for the way there from `qp`'s port.
    pub fn find(
        &self,
        qp: &QpControl<Datagram>,
        address: impl Into<Address>,
        data: &[u8],
        config: Config,
    ) -> Result<Pending<Service>> {
        let attempt = self.attempt(Purpose::Service, qp, address.into(), data, &config)?;
        Ok(Pending::new(attempt, "the service to answer", Service::new))
    }

    /// Starts joining the multicast group with that address, whose port does not matter. The QP must
    /// have been created with [`QKEY`].
    ///
    /// Under Linux's driver, [`Config::source`] chooses the interface if no route does.
    pub fn join(
        &self,
        qp: &QpControl<Datagram>,
        group: impl Into<Address>,
        config: Config,
    ) -> Result<Pending<Membership>> {
        self.info().features.require(Features::MULTICAST)?;
        let attempt = self.attempt(Purpose::Group, qp, group.into(), &[], &config)?;
        Ok(Pending::new(attempt, "the multicast group", Membership::new))
    }

    /// What our own connection manager has counted. It is `None` before its first use, and under
    /// Linux's driver, which has its counts in the port's `cm_*` folders in sysfs.
    pub fn connection_counters(&self) -> Option<Counters> {
        self.started_manager()?.counters()
    }

    fn attempt<T: Transport>(
        &self,
        purpose: Purpose,
        qp: &QpControl<T>,
        address: Address,
        data: &[u8],
        config: &Config,
    ) -> Result<Attempt> {
        self.require_same(qp.device())?;
        check_config(config).and_then(|()| check_data(purpose, Step::Request, data))?;
        let (address, is_group) = (address.canonical(), purpose == Purpose::Group);
        if address.gid().is_multicast() != is_group || address.is_unspecified() {
            return Err(Error::Invalid(match is_group {
                true => "that is not a multicast address",
                false => "a peer's address must be that of one host",
            }));
        }
        if let (Address::Ip(peer), Some(source)) = (address, config.source)
            && peer.is_ipv4() != source.to_canonical().is_ipv4()
        {
            return Err(Error::Invalid("one of the two addresses is IPv4, and the other is not"));
        }
        let qp = qp.tether(config)?;
        if is_group && qp.qkey != QKEY {
            return Err(Error::Invalid(
                "to join a group, create the queue pair with `connect::QKEY`",
            ));
        }
        let key = self.manager()?.start(purpose, qp, address, data, config)?;
        Ok(Attempt { device: self.clone(), key })
    }

    /// For `bareverbs-capi`, which leaves QPs to their programs.
    #[doc(hidden)]
    pub fn manager(&self) -> Result<&dyn Manager> {
        self.started_manager().map_or_else(
            || {
                self.manager_or(|| match self.control().manager(self.info())? {
                    Some(kernels) => Ok(kernels),
                    // SAFETY: the device keeps the manager, and drops it before it stops the card.
                    None => unsafe { own::start(self) },
                })
            },
            Ok,
        )
    }
}
