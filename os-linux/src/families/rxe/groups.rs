//! Membership of IP multicast groups.
//!
//! Soft-RoCE's packets pass through the IP stack, which drops those of a group that no socket has
//! joined. The driver only sets the interface's Ethernet filter (`rxe_mcast_add`), so we join too.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::net::Ipv6Addr;
use std::os::fd::AsRawFd;
use std::ptr;
use std::sync::{Mutex, PoisonError};

use bareverbs::{Gid, Result};
use libc::c_int;

use crate::error::refused;
use crate::sys;

/// The groups that a context's queue pairs are in.
#[derive(Default)]
pub struct Groups(Mutex<HashMap<[u8; 16], Group>>);

struct Group {
    /// It has no port, so it receives nothing. Each group has its own, because a socket may join
    /// only 20 by default.
    _socket: File,
    qp_handles: HashSet<u32>,
}

impl Groups {
    pub fn join(&self, qp_handle: u32, group: Gid, interface: u32) -> Result<()> {
        let mut groups = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let group = match groups.entry(group.0) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let _socket = member(group.into(), interface)
                    .map_err(|error| refused("joining an IP multicast group", &error))?;
                entry.insert(Group { _socket, qp_handles: HashSet::new() })
            }
        };
        group.qp_handles.insert(qp_handle);
        Ok(())
    }

    pub fn leave(&self, qp_handle: u32, group: Gid) {
        let mut groups = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Entry::Occupied(mut entry) = groups.entry(group.0) {
            entry.get_mut().qp_handles.remove(&qp_handle);
            if entry.get().qp_handles.is_empty() {
                entry.remove();
            }
        }
    }
}

/// A socket that is in `group` on that interface until it is closed.
fn member(group: Ipv6Addr, interface: u32) -> io::Result<File> {
    match group.to_ipv4_mapped() {
        Some(group) => {
            let request = libc::ip_mreqn {
                imr_multiaddr: libc::in_addr { s_addr: u32::from_ne_bytes(group.octets()) },
                imr_address: libc::in_addr { s_addr: libc::INADDR_ANY },
                imr_ifindex: interface as c_int,
            };
            socket_with(libc::AF_INET, libc::IPPROTO_IP, libc::IP_ADD_MEMBERSHIP, &request)
        }
        None => {
            let request = libc::ipv6_mreq {
                ipv6mr_multiaddr: libc::in6_addr { s6_addr: group.octets() },
                ipv6mr_interface: interface,
            };
            socket_with(libc::AF_INET6, libc::IPPROTO_IPV6, libc::IPV6_ADD_MEMBERSHIP, &request)
        }
    }
}

fn socket_with<T>(family: c_int, level: c_int, option: c_int, value: &T) -> io::Result<File> {
    let kind = libc::SOCK_DGRAM | libc::SOCK_CLOEXEC;
    // SAFETY: the descriptor is new.
    let socket = unsafe { sys::new_file(libc::socket(family, kind, 0)) }?;
    let (value, size) = (ptr::from_ref(value).cast(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the call reads `size` bytes, which are the value's.
    sys::checked(unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, value, size) })?;
    Ok(socket)
}
