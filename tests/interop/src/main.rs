//! Plays one end of `ucmatose`, `rdma_server` or `udaddy`, through our connection manager.

mod ourselves;

use std::net::{IpAddr, Ipv6Addr};
use std::path::PathBuf;

use anyhow::Result;
use bareverbs::connect::{Address, Config};
use bareverbs::{Device, Profile};
use bareverbs_linux::Options;
use bareverbs_traffic::stock::{self, PATIENCE, Role};
use clap::{Parser, ValueEnum};

#[derive(Clone, Copy, Debug, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Program {
    Ucmatose,
    RdmaServer,
    Udaddy,
    /// No stock program, but checks of the kernel's back end against itself.
    Ourselves,
}

#[derive(Debug, Parser)]
struct Args {
    program: Program,
    address: Address,
    /// By default, the one that the route to the address starts at
    #[arg(long)]
    device: Option<String>,
    /// Be the server, and write the port's GID to this file once it listens
    #[arg(long)]
    serve: Option<PathBuf>,
    /// Our own IP address
    #[arg(long)]
    source: Option<IpAddr>,
    /// The GID of the port that has the address
    #[arg(long)]
    via: Option<Ipv6Addr>,
}

impl Args {
    fn open(&self) -> Result<Device> {
        let ipv4 = self.source.and_then(|it| if let IpAddr::V4(it) = it { Some(it) } else { None });
        let options = Options::new().profile(Profile::new().ipv4(ipv4));
        let device = match &self.device {
            Some(name) => options.open(name)?,
            None => options.open_for(self.address)?.0,
        };
        Ok(device.wait_until_active(1, PATIENCE).map(|_| device)?)
    }

    fn config(&self) -> Config {
        // Soft-RoCE stalls with its guest, so a packet gets half a second.
        let mut config = Config::new().timeout(17);
        (config.source, config.via) = (self.source, self.via.map(Into::into));
        config
    }

    fn play(&self, device: &Device, program: stock::Program) -> Result<()> {
        let mut role = Role::Client(self.address, self.config());
        if let Some(file) = &self.serve {
            role = program.listen(device, self.address, self.config())?;
            let gid = Ipv6Addr::from(device.gid(1, 0)?.map(|it| it.gid).unwrap_or_default());
            std::fs::write(file, format!("{gid}\n"))?;
        }
        println!("the peer was {}", program.play(device, &mut role)?);
        Ok(())
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    let device = args.open()?;
    match args.program {
        Program::Ucmatose => args.play(&device, stock::Program::Ucmatose),
        Program::RdmaServer => args.play(&device, stock::Program::RdmaServer),
        Program::Udaddy => args.play(&device, stock::Program::Udaddy),
        Program::Ourselves => ourselves::check(&args, &device),
    }?;
    println!("{:?} has passed; {:?}", args.program, device.connection_counters());
    Ok(device.close().map_err(bareverbs::Error::from)?)
}
