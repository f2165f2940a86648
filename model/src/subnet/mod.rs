//! Subnet management: the agents in cards and in the switch, and a subnet manager of our own.

mod administrator;
mod agent;
mod counters;
mod forwarding;
mod link;
mod mad;
mod managed;
mod manager;
mod port;
mod settings;
#[cfg(test)]
mod tests;

pub(crate) use forwarding::PortSet;
pub(crate) use link::{Jack, Links};
pub(crate) use mad::PortInfo;
pub(crate) use managed::{ManagedSwitch, SWITCH_PORTS};
pub(crate) use manager::Assignment;
pub(crate) use port::{Identity, Port, PortEvent, RoceGid};
pub(crate) use settings::PortState;
