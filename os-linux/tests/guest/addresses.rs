//! The choice of a local GID, on a Soft-RoCE device that the rig's `addresses` check makes anew for
//! each test. It has no IP address yet.

use std::fs::File;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::AsRawFd;
use std::thread;
use std::time::{Duration, Instant};

use bareverbs::{Device, Event, Gid, PortEvent, QpConfig, QueuePair};

use crate::process::{figure, shell};
use crate::{PATIENCE, active};

struct Network(Device);

impl Network {
    fn new() -> Self {
        Self(active(bareverbs_linux::open("wire").unwrap()))
    }

    /// Runs a command, and waits until the GID table has an address, or no longer has it.
    fn change(&self, command: &str, gid: Gid, is_present: bool) {
        shell(command);
        let start = Instant::now();
        while self.0.gids(1).unwrap().any(|entry| entry.unwrap().gid == gid) != is_present {
            assert!(start.elapsed() < PATIENCE, "the GID table did not follow `{command}`");
            thread::sleep(Duration::from_millis(10));
        }
    }

    fn add(&self, host: u8) {
        self.change(&format!("ip address add 198.18.{host}.1/24 dev wire0"), ipv4(host), true);
    }

    fn qp(&self) -> QueuePair {
        let (pd, cq) = (self.0.create_pd().unwrap(), self.0.create_cq(32).unwrap());
        pd.create_qp(&cq, &cq, QpConfig::reliable()).unwrap()
    }

    fn default_gid(&self) -> Gid {
        self.0.routable_gid(1).unwrap().gid
    }
}

fn ipv4(host: u8) -> Gid {
    Ipv4Addr::new(198, 18, host, 1).to_ipv6_mapped().into()
}

#[test]
#[ignore = "needs a guest"]
fn the_default_gid_is_one_of_the_callers_network_namespace() {
    let network = Network::new();
    network.add(1);
    // Inside, the interface has the same name as the host's.
    let inside = "modprobe 8021q
        ip link add link wire0 name tagged type vlan id 9
        ip link set tagged netns inner
        ip -netns inner link set tagged name wire0 up
        ip -netns inner address add 198.18.2.1/24 dev wire0";
    network.change(inside, ipv4(2), true);
    assert_eq!(network.default_gid(), ipv4(1));
    let enter = || {
        let namespace = File::open("/run/netns/inner").unwrap();
        assert_eq!(unsafe { libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWNET) }, 0);
        network.default_gid()
    };
    assert_eq!(thread::scope(|scope| scope.spawn(enter).join().unwrap()), ipv4(2));

    network.change("ip address flush dev wire0 scope global", ipv4(1), false);
    assert!(Ipv6Addr::from(network.default_gid()).is_unicast_link_local());
}

#[test]
#[ignore = "needs a guest"]
fn a_queue_pair_keeps_the_gid_that_its_endpoint_named() {
    let network = Network::new();
    network.add(1);
    network.add(2);
    network.change("ip address delete 198.18.1.1/24 dev wire0", ipv4(1), false);
    let qp = network.qp();
    let endpoint = qp.endpoint().unwrap();
    assert_eq!(endpoint.gid, ipv4(2));

    // This one fills the hole, so it comes first.
    network.add(3);
    assert_eq!(network.qp().endpoint().unwrap().gid, ipv4(3));
    let index = qp.path_to(&endpoint).unwrap().route.unwrap().gid_index;
    assert_eq!(network.0.gid(1, index).unwrap().unwrap().gid, ipv4(2));
    assert_eq!(qp.endpoint(), Ok(endpoint));

    network.change("ip address delete 198.18.2.1/24 dev wire0", ipv4(2), false);
    let refusal = qp.connect(&endpoint).unwrap_err().to_string();
    assert!(refusal.contains("no longer has the GID"), "{refusal}");
    qp.connect(&qp.endpoint().unwrap()).unwrap();
}

#[test]
#[ignore = "needs a guest"]
fn the_gid_table_is_read_again_only_when_it_has_changed() {
    let network = Network::new();
    assert!(Ipv6Addr::from(network.default_gid()).is_unicast_link_local());
    network.add(1);
    assert_eq!(network.default_gid(), ipv4(1));
    // The program still gets the event that ended the cache.
    assert_eq!(network.0.next_event(), Ok(Some(Event::Port(1, PortEvent::GidsChanged))));

    // The kernel may still be adding the link-local address, which costs one more reading.
    let (table, before) = (network.0.port(1).unwrap().gids, reads());
    (0..20).for_each(|_| assert_eq!(network.default_gid(), ipv4(1)));
    let reads = reads() - before;
    assert!(reads < 3 * usize::from(table), "{reads} reads for a table of {table}");
}

#[test]
#[ignore = "needs a guest"]
fn gids_of_different_ip_versions_are_refused_by_name() {
    let network = Network::new();
    let link_local = network.qp().endpoint().unwrap();
    network.add(1);
    let refusal = network.qp().connect(&link_local).unwrap_err().to_string();
    assert!(refusal.contains("is an IPv4 address, and the other is not"), "{refusal}");
}

/// How many `read` calls this thread has made.
fn reads() -> usize {
    figure("/proc/thread-self/io", "syscr")
}
