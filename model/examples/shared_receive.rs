//! A server that answers many clients from one shared receive queue, so that its receive buffers
//! do not grow with its connections. A client that finds none free is retried by its card.

use std::collections::HashMap;
use std::error::Error;
use std::time::Duration;

use bareverbs::{Cq, Device, Endpoint, Opcode, Pd, QpConfig, Qpn, QueuePair, Request, Srq};
use bareverbs_model::{Fabric, Model};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const CLIENTS: u32 = 32;
const BUFFERS: u32 = 4;
const MESSAGE_BYTES: usize = 64;
const PATIENCE: Duration = Duration::from_secs(1);

struct Server {
    pd: Pd,
    cq: Cq,
    srq: Srq,
    connections: HashMap<Qpn, QueuePair>,
}

impl Server {
    fn new(device: &Device) -> Result<Self> {
        // Room for each connection's one send, and once for the shared receives.
        let (pd, cq) = (device.create_pd()?, device.create_cq(CLIENTS + BUFFERS)?);
        let mut srq = pd.create_srq(BUFFERS)?;
        let mut pool = pd.create_pool(BUFFERS as usize, MESSAGE_BYTES)?;
        while let Ok(buf) = pool.take() {
            srq.post(0, buf)?;
        }
        Ok(Self { pd, cq, srq, connections: HashMap::new() })
    }

    fn accept(&mut self, client: &Endpoint) -> Result<Endpoint> {
        let config = QpConfig::reliable().send_depth(1);
        let qp = self.pd.create_qp_with_srq(&self.cq, &self.cq, &self.srq, config)?;
        qp.connect(client)?;
        let endpoint = qp.endpoint()?;
        self.connections.insert(qp.qpn(), qp);
        Ok(endpoint)
    }

    /// Answers `count` requests in capitals. Each answer goes out in its request's buffer, which
    /// then returns to the shared queue.
    fn answer(&mut self, mut count: u32) -> Result<()> {
        while count != 0 {
            let done = self.cq.wait(PATIENCE)?.success()?;
            let (opcode, qpn) = (done.opcode(), done.qpn());
            let mut buf = done.into_buf().ok_or("every request here has a buffer")?;
            if opcode == Opcode::Recv {
                buf.make_ascii_uppercase();
                let qp = self.connections.get_mut(&qpn).ok_or("no such connection")?;
                qp.post_send(Request::send(buf))?;
            } else {
                self.srq.post(0, buf)?;
                count -= 1;
            }
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let [server, clients] = Fabric::new().open_pair(Model::Mlx4)?;
    let mut server = Server::new(&server)?;

    let pd = clients.create_pd()?;
    let (sends, mut answers) = (clients.create_cq(CLIENTS)?, clients.create_cq(CLIENTS)?);
    let mut pool = pd.create_pool(2 * CLIENTS as usize, MESSAGE_BYTES)?;
    let mut qps = Vec::new();
    for client in 0..CLIENTS {
        let mut qp = pd.create_qp(&sends, &answers, QpConfig::reliable().depth(1))?;
        qp.connect(&server.accept(&qp.endpoint()?)?)?;
        qp.post_recv(client.into(), pool.take()?)?;
        qp.post_send(Request::send(pool.take_with(format!("client {client}").as_bytes())?))?;
        qps.push(qp);
    }

    server.answer(CLIENTS)?;
    for _ in 0..CLIENTS {
        let answer = answers.wait(PATIENCE)?.success()?;
        assert_eq!(answer.data(), format!("CLIENT {}", answer.id()).as_bytes());
    }
    println!("{BUFFERS} buffers served {CLIENTS} clients");
    Ok(())
}

#[test]
fn each_client_gets_its_own_answer() -> Result<()> {
    main()
}
