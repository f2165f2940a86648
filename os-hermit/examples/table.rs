//! Serves a table of primes, which clients look up with one-sided RDMA reads. Once a client is
//! connected, this program takes no part in its lookups.
//!
//! A client connects through `bareverbs::exchange`, to the address that this prints. It gets 16
//! bytes: the table's `Remote`, and how many rows it has. That number and each row are big-endian
//! and 32 bits wide.
//!
//! An application of your own also links the kernel, with `use hermit as _;`.

use std::collections::VecDeque;
use std::error::Error;
use std::time::Duration;

use bareverbs::exchange::{Config, Exchange};
use bareverbs::{Access, Profile, QpConfig};

const ROWS: u32 = 2000;
/// The client after that many takes the place of the oldest.
const CLIENTS: usize = 16;
const PATIENCE: Duration = Duration::from_secs(600);

fn main() -> Result<(), Box<dyn Error>> {
    let device = bareverbs_hermit::open_with(&Profile::small().qps(2 * CLIENTS as u32))?;
    device.wait_until_active(1, PATIENCE)?;
    let (pd, mut cq) = (device.create_pd()?, device.create_cq(1024)?);

    let mut table = pd.expose(ROWS as usize * size_of::<u32>(), Access::REMOTE_READ)?;
    let primes = (2u32..).filter(|n| (2..=n.isqrt()).all(|divisor| n % divisor != 0));
    for (offset, prime) in (0..table.size()).step_by(size_of::<u32>()).zip(primes) {
        table.write(offset, &prime.to_be_bytes())?;
    }
    let offer = [&table.remote().to_bytes()[..], &ROWS.to_be_bytes()].concat();

    let mut exchange = Exchange::new(&pd, Config::new())?;
    println!("serving {ROWS} primes at {}", exchange.address());
    let mut clients = VecDeque::new();
    loop {
        let qp = pd.create_qp(&cq, &cq, QpConfig::reliable().depth(1))?;
        // Waiting also answers the subnet manager.
        let outcome = exchange.accept(&qp, &offer)?.wait(PATIENCE);
        match outcome {
            Ok(client) => {
                println!("connected to {}", client.endpoint().gid);
                clients.push_back(qp);
            }
            // Nobody came, or a client fell silent half way.
            Err(bareverbs::Error::Timeout { .. }) => qp.close(&mut cq)?,
            Err(error) => return Err(error.into()),
        }
        if clients.len() > CLIENTS
            && let Some(oldest) = clients.pop_front()
        {
            oldest.close(&mut cq)?;
        }
    }
}
