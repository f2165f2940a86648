//! Two queue pairs on one card exchange messages under tokio, with no thread that spins.
//!
//!     cargo run --example tokio -- rxe0

use std::error::Error;
use std::time::Duration;

use bareverbs::{Cq, Opcode, Pd, Pool, QpConfig, QueuePair, Request};
use bareverbs_linux::{Background, Options};
use tokio::time::{sleep, timeout};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const ROUNDS: u32 = 10;

struct End {
    qp: QueuePair,
    cq: Cq,
    pool: Pool,
}

impl End {
    fn new(pd: &Pd) -> Result<Self> {
        let cq = pd.device().create_cq(32)?;
        let mut qp = pd.create_qp(&cq, &cq, QpConfig::reliable())?;
        let mut pool = pd.create_pool(8, 64)?;
        qp.post_recv(0, pool.take()?)?;
        Ok(Self { qp, cq, pool })
    }

    fn send(&mut self, text: &str) -> Result<()> {
        Ok(self.qp.post_send(Request::send(self.pool.take_with(text.as_bytes())?))?)
    }

    async fn receive(&mut self) -> Result<String> {
        loop {
            let completion = self.cq.next().await?.success()?;
            if completion.opcode() == Opcode::Recv {
                self.qp.post_recv(0, self.pool.take()?)?;
                return Ok(String::from_utf8_lossy(completion.data()).into());
            }
        }
    }
}

async fn ask(end: &mut End) -> Result<()> {
    for round in 1..=ROUNDS {
        sleep(Duration::from_millis(20)).await;
        end.send(&format!("round {round}"))?;
        println!("{}", end.receive().await?);
    }
    Ok(())
}

async fn answer(end: &mut End) -> Result<()> {
    for _ in 0..ROUNDS {
        let text = end.receive().await?;
        end.send(&text.to_uppercase())?;
    }
    Ok(())
}

async fn run() -> Result<()> {
    let device = match std::env::args().nth(1) {
        Some(name) => bareverbs_linux::open(&name)?,
        None => Options::new().open_first()?,
    };
    let _background = Background::start(&device)?;
    let pd = device.create_pd()?;
    let (mut client, mut server) = (End::new(&pd)?, End::new(&pd)?);
    client.qp.connect(&server.qp.endpoint()?)?;
    server.qp.connect(&client.qp.endpoint()?)?;
    let both = async { tokio::try_join!(ask(&mut client), answer(&mut server)) };
    timeout(Duration::from_secs(60), both).await?.map(drop)
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    if let Err(error) = run().await {
        eprintln!("error: {error}");
        std::process::exit(1);
    }
}
