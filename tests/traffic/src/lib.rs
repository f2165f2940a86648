//! Checked sends, writes, reads and atomics, for images that have no test harness.
//!
//! It needs no standard library and no heap, so boards, Hermit and Linux run the same traffic. In each
//! round each end writes, reads, runs three atomics and sends, and every byte is compared.
#![no_std]

mod end;
mod script;
mod server;
pub mod stock;

use core::ops::AddAssign;

use bareverbs::{Device, Error, Rejected};

use crate::end::End;
use crate::script::{ROUNDS, Side};
pub use crate::server::Server;

/// What has been checked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Tally {
    /// Sends, writes, reads and atomics.
    pub operations: u32,
    /// Their bytes.
    pub bytes: u32,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, more: Self) {
        self.operations += more.operations;
        self.bytes += more.bytes;
    }
}

/// Why the traffic did not pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[allow(missing_docs, reason = "each variant's message says what its fields are")]
pub enum Failure {
    /// A verb or a request failed.
    #[error(transparent)]
    Verbs(#[from] Error),
    /// The data is wrong.
    #[error("mismatch in {what} in round {round}: {found:#x}, not {expected:#x}")]
    Mismatch { what: &'static str, round: usize, found: u64, expected: u64 },
}

impl From<Rejected> for Failure {
    fn from(rejected: Rejected) -> Self {
        Self::Verbs(rejected.error)
    }
}

/// Runs the traffic both ways between two devices whose first ports are active. They may be one
/// and the same.
pub fn between(a: &Device, b: &Device) -> Result<Tally, Failure> {
    run(
        &mut End::new(&a.create_pd()?, Side::Server)?,
        &mut End::new(&b.create_pd()?, Side::Client)?,
    )
}

fn run(server: &mut End, client: &mut End) -> Result<Tally, Failure> {
    server.qp.connect(&client.qp.endpoint()?)?;
    client.qp.connect(&server.qp.endpoint()?)?;
    for round in 0..ROUNDS {
        server.drive(round, client.region.remote())?;
        client.drive(round, server.region.remote())?;
        server.check(round)?;
        client.check(round)?;
    }
    server.tally += client.tally;
    Ok(server.tally)
}

#[cfg(test)]
mod tests {
    use bareverbs_model::{Fabric, Model};

    use super::*;
    use crate::script::{INBOX, SHELF, range};

    #[test]
    fn it_passes_between_two_cards_and_on_one() {
        for &model in Model::ALL {
            let [a, b] = Fabric::new().open_pair(model).unwrap();
            let all = Ok(Tally { operations: 60, bytes: 43644 });
            assert_eq!((between(&a, &b), between(&a, &a)), (all, all), "{model}");
        }
    }

    #[test]
    fn one_wrong_byte_fails_it() {
        let spoiled = [
            (SHELF + range(4).end - 1, "a read"),
            (INBOX + range(4).end, "the byte beside a write"),
            (8 * 4 + 7, "a fetch-and-add"),
        ];
        for (offset, name) in spoiled {
            let pds = Fabric::new().open_pair(Model::Mlx4).unwrap().map(|it| it.create_pd());
            let [server, client] = pds.map(Result::unwrap);
            let mut server = End::new(&server, Side::Server).unwrap();
            server.region.write(offset, &[0x5a]).unwrap();
            let result = run(&mut server, &mut End::new(&client, Side::Client).unwrap());
            let Err(Failure::Mismatch { what, round, .. }) = result else { panic!("{result:?}") };
            assert_eq!((what, round), (name, 4));
        }
    }
}
