//! Rigs and measurements that need QEMU or C.

mod boards;
mod caller;
mod capture;
mod cross;
mod debian;
mod fabric;
mod fuzz;
mod hermit;
mod peer;
mod programs;
mod qemu;
mod rdma_core;
mod release;
mod rig;
mod size;
mod soak;
mod toolchain;
mod trace;
mod workspace;

use std::process::ExitCode;

use clap::Parser;

/// Rigs and measurements that need QEMU or C. What they fetch and build stays under `target/`.
#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Boot a stock Linux guest with software cards, and run checks in it
    Rig(rig::Args),
    /// Run Debian's unmodified RDMA programs on our libibverbs and librdmacm
    Programs(programs::Args),
    /// Boot the bare-metal boards with software cards, and measure their stack and memory
    Boards(boards::Args),
    /// Boot Hermit applications with software cards
    Hermit(hermit::Args),
    /// Boot Linux, Hermit and a board on one subnet, and move checked data between them
    Fabric(fabric::Args),
    /// Measure the driver's code on Cortex-M, and check that posting and polling cannot panic
    Size(size::Args),
    /// Measure what a line that posts or polls adds to its caller, at each mix of optimisation levels
    Caller(caller::Args),
    /// Measure the CPU cost of posting and polling, beside libibverbs' own providers
    Cost(peer::cost::Args),
    /// Compare our descriptors, doorbells and completions with those of libibverbs' providers
    Diff(peer::diff::Args),
    /// Measure what a message costs in the tokio layer, and race its stream with rust-rdma-io's
    Streams(peer::streams::Args),
    /// Compare the public API with its listing
    Api(release::api::Args),
    /// Package the crates, and use them and the repository from outside the checkout
    Package,
    /// Compare our driver's firmware commands with those of Linux's
    Trace(trace::Args),
    /// Have tshark read the model's captures of InfiniBand and RoCE
    Capture,
    /// Run the tests of the core and the model on other CPUs
    Cross(cross::Args),
    /// Run random verbs programs under random faults, and check them against a reference
    Soak(soak::Args),
    /// Fuzz the driver, the software cards and the decoders
    Fuzz(fuzz::Args),
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Rig(args) => rig::run(&args),
        Task::Programs(args) => programs::run(&args),
        Task::Boards(args) => boards::run(&args),
        Task::Hermit(args) => hermit::run(&args),
        Task::Fabric(args) => fabric::run(&args),
        Task::Size(args) => size::run(&args),
        Task::Caller(args) => caller::run(&args),
        Task::Cost(args) => peer::cost::run(&args),
        Task::Diff(args) => peer::diff::run(&args),
        Task::Streams(args) => peer::streams::run(&args),
        Task::Api(args) => release::api::run(&args),
        Task::Package => release::package::run(),
        Task::Trace(args) => trace::run(&args),
        Task::Capture => capture::run(),
        Task::Cross(args) => cross::run(&args),
        Task::Soak(args) => soak::run(&args),
        Task::Fuzz(args) => fuzz::run(&args),
    };
    result
        .inspect_err(|error| eprintln!("error: {error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
