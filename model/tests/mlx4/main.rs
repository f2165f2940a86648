//! The mlx4 card through its registers, with a driver that is small enough to be made wrong.

mod driver;
mod faults;
mod hostile;
mod keys;
mod limits;
#[path = "../mellanox/mod.rs"]
mod mellanox;
mod queues;
mod rings;
mod violations;
