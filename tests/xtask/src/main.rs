//! Rigs and measurements that need QEMU or C.

fn main() {}
