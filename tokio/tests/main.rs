//! The streams, on software cards in this process and in others.
#![cfg(target_os = "linux")]

mod cases {
    mod channels;
    mod examples;
    mod failures;
    mod memory;
    mod streams;
    mod stress;
}

use std::time::Duration;

use bareverbs::Device;
use bareverbs_model::{Card, Fabric, Model};
use bareverbs_tokio::{Config, Rdma, RdmaListener, RdmaStream};

const PATIENCE: Duration = Duration::from_secs(120);

/// A client's card and a server's, on one fabric.
struct Lab {
    fabric: Fabric,
    cards: [Card; 2],
    devices: [Device; 2],
    client: Rdma,
    listener: RdmaListener,
}

impl Lab {
    async fn new(model: Model, config: Config) -> Self {
        let fabric = Fabric::new();
        let cards = [(); 2].map(|()| fabric.add(model).unwrap());
        let devices = cards.each_ref().map(|card| card.open().unwrap());
        let [client, server] = devices.each_ref().map(|device| Rdma::with(device, config).unwrap());
        let listener = server.listen(server.address(0).unwrap()).await.unwrap();
        Self { fabric, cards, devices, client, listener }
    }

    /// The client's stream, and the server's.
    async fn pair(&mut self) -> (RdmaStream, RdmaStream) {
        let client = self.client.connect(self.listener.local_addr()).await.unwrap();
        (client, self.listener.accept().await.unwrap().0)
    }
}

/// Runs `body` on a lab of each of those models. No card may see a violation.
async fn on(models: &[Model], config: Config, body: impl AsyncFn(&mut Lab)) {
    for &model in models {
        println!("{model}");
        let mut lab = Lab::new(model, config).await;
        tokio::time::timeout(PATIENCE, body(&mut lab)).await.expect("it hangs");
        lab.cards.iter().for_each(|card| assert_eq!(card.take_violations(), []));
    }
}

async fn on_each(body: impl AsyncFn(&mut Lab)) {
    on(Model::ALL, Config::new(), body).await;
}

/// Bytes that show any loss, repeat or change of order.
fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Whether a future is still pending after a moment. It is then dropped.
async fn stalls(future: impl Future) -> bool {
    tokio::time::timeout(Duration::from_millis(100), future).await.is_err()
}
