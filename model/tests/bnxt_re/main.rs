//! The bnxt_re card through its registers, with a driver that is small enough to be made wrong.

mod driver;
mod ethernet;
mod faults;
mod hostile;
mod keys;
mod limits;
#[path = "../machine/mod.rs"]
mod machine;
mod queues;
mod rings;
mod violations;
