//! The examples: their functions in this process, and their programs on a shared fabric.
#![allow(dead_code, unreachable_pub, reason = "each has a `main`")]

#[path = "../../examples/grpc.rs"]
mod grpc;
#[path = "../../examples/kv.rs"]
mod kv;
#[path = "../../examples/pipe.rs"]
mod pipe;

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};

use bareverbs_model::shared::{Hub, HubOptions, VARIABLE};

use crate::*;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn each_runs_in_one_process() {
    on(&[Model::Mlx4, Model::Mlx5Roce], Config::new(), async |lab| {
        let ((client, server), inputs) = (lab.pair().await, [noise(1, 100_000), noise(2, 7)]);
        let (mut first, mut second) = (Vec::new(), Vec::new());
        tokio::try_join!(
            pipe::pipe(client, &inputs[0][..], &mut second),
            pipe::pipe(server, &inputs[1][..], &mut first)
        )
        .unwrap();
        assert!([first, second] == inputs);

        let listen = async || {
            lab.listener.rdma().listen(lab.listener.rdma().address(0).unwrap()).await.unwrap()
        };
        let (values, health) = (listen().await, listen().await);
        let addresses = [values.local_addr(), health.local_addr()];
        let servers = [tokio::spawn(kv::server(values)), tokio::spawn(grpc::server(health))];
        let stream = &mut lab.client.connect(addresses[0]).await.unwrap();
        for value in ["blue", "", &"red".repeat(5000)] {
            kv::put(stream, "colour", value).await.unwrap();
            assert_eq!(kv::get(stream, "colour").await.unwrap(), value);
        }
        assert!(kv::get(stream, "size").await.is_err());
        assert!(
            grpc::client(lab.client.clone(), addresses[1].to_string())
                .await
                .unwrap()
                .ends_with("Serving")
        );
        servers.iter().for_each(|it| it.abort());
    })
    .await;
}

/// A process that is killed when this is dropped.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        _ = (self.0.kill(), self.0.wait());
    }
}

impl Running {
    fn start(hub: &Hub, example: &str, args: &[&str]) -> Self {
        let tests = std::env::current_exe().unwrap();
        let mut command =
            Command::new(tests.ancestors().nth(2).unwrap().join("examples").join(example));
        command.args(args).env(VARIABLE, hub.place());
        let child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        Self(child.expect("`cargo test` builds the examples, unless it is given `--test`"))
    }

    /// Starts a server, and returns its address too.
    fn listening(hub: &Hub, example: &str) -> (Self, String) {
        let (mut server, mut line) =
            (Self::start(hub, example, &["--listen", "127.0.0.1:0"]), String::new());
        BufReader::new(server.0.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
        (
            server,
            line.trim().strip_prefix("listening on ").unwrap_or_else(|| panic!("{line}")).into(),
        )
    }

    /// Gives it its input, and returns its output or its complaint.
    fn finish(mut self, input: &[u8]) -> Result<Vec<u8>, String> {
        let (mut stdin, mut output) = (self.0.stdin.take().unwrap(), Vec::new());
        std::thread::scope(|scope| {
            scope.spawn(move || stdin.write_all(input));
            self.0.stdout.as_mut().unwrap().read_to_end(&mut output).unwrap();
        });
        let complaint = std::io::read_to_string(self.0.stderr.as_mut().unwrap()).unwrap();
        self.0.wait().unwrap().success().then_some(output).ok_or(complaint)
    }
}

#[test]
fn each_runs_between_processes_that_lose_packets() {
    let hub =
        Hub::new(HubOptions::new(Model::Mlx5).fault("packet-loss,rate=0.2%".parse().unwrap()))
            .unwrap();
    let ((server, address), inputs) =
        (Running::listening(&hub, "pipe"), [noise(1, 2 << 20), noise(2, 1 << 20)]);
    let client = Running::start(&hub, "pipe", &[&address]);
    std::thread::scope(|scope| {
        let served = scope.spawn(|| server.finish(&inputs[0]));
        assert!(
            client.finish(&inputs[1]).unwrap() == inputs[0]
                && served.join().unwrap().unwrap() == inputs[1]
        );
    });

    let run = |example, args: &[&str]| Running::start(&hub, example, args).finish(b"");
    assert!(run("pipe", &[&address]).unwrap_err().contains("nobody listens"));
    let (_server, address) = Running::listening(&hub, "kv");
    run("kv", &[&address, "put", "colour", "blue"]).unwrap();
    assert_eq!(
        run("kv", &[&address.replace("127.0.0.1", "localhost"), "get", "colour"]).unwrap(),
        b"blue\n"
    );
    let (_server, address) = Running::listening(&hub, "grpc");
    assert!(run("grpc", &[&address]).unwrap().starts_with(b"200 calls"));
}
