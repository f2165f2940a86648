//! Runs the shared verbs tests on this machine's own RDMA devices.

use std::error::Error;
use std::process::ExitCode;

use bareverbs::Device;
use clap::Parser;

#[derive(Parser)]
#[command(name = "verbs-tests", about = "Runs the shared verbs tests on this machine's devices", long_about = None, help_template = "{about}\n\n{usage-heading} {usage}\n\n{all-args}")]
struct Options {
    /// A device, such as mlx4_0, rxe0 or vfio:0000:00:03.0. Give one for loopback, or two that are
    /// on one network.
    #[arg(long, required = true)]
    device: Vec<String>,
    /// The port to use on each.
    #[arg(long, default_value_t = 1)]
    ib_port: u8,
    #[command(flatten)]
    tests: libtest_mimic::Arguments,
}

fn open(name: &str) -> Result<Device, Box<dyn Error>> {
    cfg_select! {
        target_os = "linux" => { Ok(bareverbs_linux::open(name)?) }
        _ => { Err(format!("{name} can be opened only on Linux").into()) }
    }
}

fn run(mut options: Options) -> Result<ExitCode, Box<dyn Error>> {
    let devices = match &options.device[..] {
        [one] => open(one).map(|device| [device.clone(), device])?,
        [first, second] => [open(first)?, open(second)?],
        _ => return Err("give --device once or twice".into()),
    };
    options.tests.test_threads = Some(1);
    let trials = bareverbs_tests::on_devices(&options.device.join("+"), &devices, options.ib_port)?;
    Ok(bareverbs_tests::run(&options.tests, trials))
}

fn main() -> ExitCode {
    run(Options::parse()).unwrap_or_else(|error| {
        eprintln!("verbs-tests: {error}");
        ExitCode::FAILURE
    })
}
