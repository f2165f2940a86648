//! The connection manager against librdmacm's programs, in the order of `tests/guest/checks/cm_board`.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use core::time::Duration;

use bareverbs::connect::{Address, Config, Refusal};
use bareverbs::{Device, Error, ErrorKind, Gid, LinkLayer, Profile, Result};
use bareverbs_traffic::stock::{PATIENCE, Program, Role};
use defmt::println;

use crate::PEER_PATIENCE;

const OWN: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 3);
/// Linux's address on IP over InfiniBand.
const LINUX: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
pub const PROFILE: Profile = Profile::small().cqs(12).ipv4(Some(OWN));
/// Half a second for each packet, since Soft-RoCE stalls with its guest.
const PACKET_TIMEOUT: u8 = 17;
/// `udaddy` has no flag for its port, and would wait for ever for a datagram that is lost.
const PROGRAMS: [(Program, u16); 4] = [
    (Program::Ucmatose, 7471),
    (Program::Rping, 7472),
    (Program::RdmaServer, 7473),
    (Program::Udaddy, 7174),
];

pub fn check(device: &Device, is_lossy: bool) -> Result<()> {
    let config = Config::new().timeout(PACKET_TIMEOUT);
    let programs = &PROGRAMS[..PROGRAMS.len() - usize::from(is_lossy)];
    if device.wait_until_active(1, PEER_PATIENCE)?.link_layer == LinkLayer::InfiniBand {
        // Linux reaches us only by GID here, which of its programs only `ucmatose` takes.
        let (program, port) = programs[0];
        let linux = serve(
            device,
            program,
            &mut program.listen(device, (Gid::default(), port).into(), config)?,
        )?;
        visit(device, program, (linux.gid(), port).into(), config)?;
        let config = config.via(linux.gid()).source(OWN.into());
        return programs.iter().try_for_each(|&(it, port)| {
            visit(device, it, (IpAddr::V4(LINUX), port).into(), config)
        });
    }
    let mut servers =
        PROGRAMS.map(|(it, port)| it.listen(device, (IpAddr::V4(OWN), port).into(), config));
    // First Soft-RoCE comes, and then a card.
    for _ in 0..2 {
        for (&(program, port), server) in programs.iter().zip(&mut servers) {
            let peer = serve(device, program, server.as_mut().map_err(|error| *error)?)?;
            visit(
                device,
                program,
                (Ipv6Addr::from(peer.gid()).to_canonical(), port).into(),
                config,
            )?;
        }
    }
    Ok(())
}

/// Linux may still be booting.
fn serve(device: &Device, program: Program, server: &mut Role) -> Result<Address> {
    let is_absent = |error| matches!(error, Error::Timeout { what: "a request", .. });
    insist(device, PEER_PATIENCE, is_absent, || program.play(device, server))
        .inspect(|_| println!("checked: {} as the server", program))
}

/// The server may not have started yet.
fn visit(device: &Device, program: Program, address: Address, config: Config) -> Result<()> {
    let is_absent = |error| error == Error::NotConnected(Refusal::NobodyListens);
    insist(device, PATIENCE, is_absent, || program.play(device, &mut Role::Client(address, config)))
        .map(|_| println!("checked: {} as the client", program))
}

fn insist(
    device: &Device,
    patience: Duration,
    is_absent: fn(Error) -> bool,
    mut attempt: impl FnMut() -> Result<Address>,
) -> Result<Address> {
    let end = device.clock().now() + patience;
    loop {
        match attempt() {
            Err(error) if is_absent(error) && device.clock().now() < end => {}
            outcome => return outcome,
        }
        // A wait answers the network meanwhile.
        match device.wait_for_event(Duration::from_millis(500)) {
            Err(error) if error.kind() != ErrorKind::TimedOut => return Err(error),
            _ => {}
        }
    }
}
