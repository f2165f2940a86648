//! The traffic against another machine, which `tests/guest/verbs-peer` can be.

use core::time::Duration;

use bareverbs::exchange::{Address, Config, Exchange};
use bareverbs::{Device, Remote};

use crate::end::End;
use crate::script::{ROUNDS, Side};
use crate::{Failure, Tally};

/// An end that a client can find through the exchange. Each gives the other its region's [`Remote`].
#[derive(Debug)]
pub struct Server {
    exchange: Exchange,
    end: End,
}

impl Server {
    /// Gets ready on the device's first port, which is active.
    pub fn new(device: &Device) -> Result<Self, Failure> {
        let pd = device.create_pd()?;
        Ok(Self { exchange: Exchange::new(&pd, Config::new())?, end: End::new(&pd, Side::Server)? })
    }

    /// Where the client finds it.
    pub fn address(&self) -> Address {
        self.exchange.address()
    }

    /// Waits up to `timeout` for a client, and runs the traffic with it.
    pub fn serve(mut self, timeout: Duration) -> Result<Tally, Failure> {
        let end = &mut self.end;
        let client =
            self.exchange.accept(&end.qp, &end.region.remote().to_bytes())?.wait(timeout)?;
        let no_region = bareverbs::Error::Invalid("the client's data is not a `Remote`");
        let region = Remote::from_bytes(client.data().try_into().or(Err(no_region))?);
        for round in 0..ROUNDS {
            end.drive(round, region)?;
            end.check(round)?;
        }
        Ok(end.tally)
    }
}
