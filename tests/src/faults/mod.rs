//! The tests that need a software card's hooks. They know nothing of any one family.

mod doorbells;
mod events;
mod exchange;
mod failed_qps;
mod firmware;
mod flushing;
mod futures;
mod handlers;
mod in_flight;
mod keys;
mod liar;
mod limits;
mod manager;
mod misuse;
mod naming;
mod packets;
mod profiles;
mod queued_binds;
mod races;
mod raw;
mod tracing;
mod wraps;
