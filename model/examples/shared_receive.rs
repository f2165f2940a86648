//! A server that answers many clients from one shared receive queue (SRQ), so that its receive
//! buffers do not grow with its connections. A client that finds none free is retried by its card.
//!
//! One client's failure must not reach the others. So the server closes only that connection, and
//! every buffer that comes back, whatever became of its request, is posted again.

use std::collections::HashMap;
use std::time::Duration;

use bareverbs::{
    Completion, Cq, Device, Endpoint, Error, Event, Opcode, Pd, Pool, QpAttributes, QpConfig,
    QpEvent, Qpn, QueuePair, Request, Result, Srq,
};
use bareverbs_model::{Fabric, Model};

const CLIENTS: u32 = 32;
const BUFFERS: u32 = 4;
const MESSAGE_BYTES: usize = 64;
/// Longer than a card tries to reach a client that has gone.
const PATIENCE: Duration = Duration::from_secs(2);

struct Server {
    pd: Pd,
    cq: Cq,
    srq: Srq,
    /// A buffer that is dropped returns here.
    pool: Pool,
    connections: HashMap<Qpn, QueuePair>,
}

impl Server {
    fn new(device: &Device) -> Result<Self> {
        // Room for each connection's sends, and once for the shared receives.
        let (pd, cq) = (device.create_pd()?, device.create_cq((CLIENTS + 1) * BUFFERS)?);
        let (srq, pool) =
            (pd.create_srq(BUFFERS)?, pd.create_pool(BUFFERS as usize, MESSAGE_BYTES)?);
        let mut server = Self { pd, cq, srq, pool, connections: HashMap::new() };
        server.refill()?;
        Ok(server)
    }

    /// Posts every buffer that is not in use.
    fn refill(&mut self) -> Result<()> {
        while let Ok(buf) = self.pool.take() {
            self.srq.post(0, buf)?;
        }
        Ok(())
    }

    fn accept(&mut self, client: &Endpoint) -> Result<Endpoint> {
        let config = QpConfig::reliable().send_depth(BUFFERS);
        let qp = self.pd.create_qp_with_srq(&self.cq, &self.cq, &self.srq, config)?;
        // By default an answer waits for ever for the client's receive, and keeps its buffer.
        qp.connect_with(client, &QpAttributes::new().rnr_retries(6))?;
        let endpoint = qp.endpoint()?;
        self.connections.insert(qp.qpn(), qp);
        Ok(endpoint)
    }

    /// Answers requests until none has come for a while.
    fn run(&mut self) -> Result<()> {
        let mut is_quiet = false;
        while !is_quiet {
            match self.cq.wait(PATIENCE) {
                Ok(done) => {
                    let qpn = done.qpn();
                    self.answer(done).or_else(|error| self.close(qpn, error))?;
                }
                Err(Error::Timeout { .. }) => is_quiet = true,
                Err(error) => return Err(error),
            }
            // A connection that fails while it holds no buffer has no completion to say so.
            while let Some(event) = self.pd.device().next_event()? {
                use QpEvent::{AccessViolation, Fatal, InvalidRequest};
                if let Event::Qp(qpn, why @ (AccessViolation | Fatal | InvalidRequest)) = event {
                    self.close(qpn, why)?;
                }
            }
            self.refill()?;
        }
        Ok(())
    }

    /// Answers a request in capitals, from its own buffer. An error concerns that client alone.
    fn answer(&mut self, done: Completion) -> Result<()> {
        let (opcode, qp) = (done.opcode(), self.connections.get_mut(&done.qpn()));
        if let (Opcode::Recv, Some(qp), Some(mut buf)) = (opcode, qp, done.success()?.into_buf()) {
            buf.make_ascii_uppercase();
            qp.post_send(Request::send(buf))?;
        }
        Ok(())
    }

    /// Ends one connection. The buffers that it held return to the pool.
    fn close(&mut self, qpn: Qpn, why: impl std::fmt::Debug) -> Result<()> {
        let Some(qp) = self.connections.remove(&qpn) else { return Ok(()) };
        println!("closing {qpn}: {why:?}");
        Ok(qp.close(&mut self.cq)?)
    }
}

/// What a client does.
#[derive(Clone, Copy, PartialEq)]
enum Habit {
    Behaves,
    SendsTooMuch,
    PostsNoReceive,
    Leaves,
}

/// Half of the clients fail, which is enough of each kind to use up the server's buffers.
fn habit(client: u32) -> Habit {
    use Habit::*;
    [SendsTooMuch, Behaves, PostsNoReceive, Behaves, Leaves, Behaves][client as usize % 6]
}

fn demonstrate(model: Model) -> std::result::Result<(), Box<dyn std::error::Error>> {
    let [server, clients] = Fabric::new().open_pair(model)?;
    let mut server = Server::new(&server)?;

    let pd = clients.create_pd()?;
    let (mut sends, mut answers) = (clients.create_cq(CLIENTS)?, clients.create_cq(CLIENTS)?);
    let mut pool = pd.create_pool(2 * CLIENTS as usize, 2 * MESSAGE_BYTES)?;
    let mut qps = Vec::new();
    for client in 0..CLIENTS {
        let mut qp = pd.create_qp(&sends, &answers, QpConfig::reliable().depth(1))?;
        qp.connect(&server.accept(&qp.endpoint()?)?)?;
        if habit(client) == Habit::Behaves {
            qp.post_recv(client.into(), pool.take()?)?;
        }
        let width = if habit(client) == Habit::SendsTooMuch { MESSAGE_BYTES } else { 0 };
        let request = format!("client {client:width$}");
        qp.post_send(Request::send(pool.take_with(request.as_bytes())?))?;
        if habit(client) == Habit::Leaves {
            qp.close((&mut sends, &mut answers))?;
        } else {
            qps.push(qp);
        }
        // Requests pile up, twice as many as there are buffers.
        if (client + 1) % (2 * BUFFERS) == 0 {
            server.run()?;
        }
    }

    let served = (0..CLIENTS).filter(|&client| habit(client) == Habit::Behaves).count();
    for _ in 0..served {
        let answer = answers.wait(PATIENCE)?.success()?;
        assert_eq!(answer.data(), format!("CLIENT {}", answer.id()).as_bytes());
    }
    // The SRQ is full again: it takes a request for each buffer while the server does nothing.
    while sends.poll()?.is_some() {}
    for _ in 0..BUFFERS {
        qps[1].post_send(Request::send(pool.take_with(b"again")?))?;
        sends.wait(PATIENCE)?.success()?;
    }
    println!("{BUFFERS} buffers served {served} clients, while the others failed");
    Ok(())
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    demonstrate(Model::Mlx4)
}

#[test]
fn each_client_gets_its_own_answer_while_others_fail() {
    for &model in Model::ALL {
        demonstrate(model).unwrap_or_else(|error| panic!("{model}: {error}"));
    }
}
