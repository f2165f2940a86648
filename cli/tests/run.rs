//! `bareverbs run`, with our own command and this test's own executable as its programs.
#![cfg(target_os = "linux")]

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Output, Stdio};
use std::time::Duration;

use bareverbs::connect::{Address, Config, Refusal};
use bareverbs::{Access, Device, Error, ErrorKind, QpConfig, Remote, Request, Status};
use bareverbs_model::Model;
use bareverbs_model::shared::{self, Hub, HubOptions, MAX_CARDS, SharedError, VARIABLE};
use rustix::process::{Pid, Signal, kill_process};

const BAREVERBS: &str = env!("CARGO_BIN_EXE_bareverbs");
const PATIENCE: Duration = Duration::from_secs(60);
const BYTES: usize = 1 << 20;

fn run(flags: &[&str], script: &str) -> Command {
    let mut command = Command::new(BAREVERBS);
    command.arg("run").args(flags).args(["--", "sh", "-c", script]).env("B", BAREVERBS);
    command
}

fn text(Output { stdout, stderr, .. }: &Output) -> String {
    String::from_utf8_lossy(&[&stdout[..], stderr].concat()).into()
}

fn signal(child: &Child, signal: Signal) {
    kill_process(Pid::from_child(child), signal).unwrap();
}

/// Starts a program, and waits until it has printed a line that ends in "ready".
fn start(command: &mut Command) -> Child {
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().ends_with("ready")));
    child
}

#[test]
fn it_gives_the_programs_status_and_passes_signals_on() {
    assert_eq!(run(&[], "exit 7").status().unwrap().code(), Some(7));
    assert_eq!(run(&[], "kill -KILL $$").status().unwrap().code(), Some(137));
    let mut child =
        start(&mut run(&[], "trap 'exit 9' TERM; echo ready; while sleep 0.05; do :; done"));
    signal(&child, Signal::TERM);
    assert_eq!(child.wait().unwrap().code(), Some(9));

    let output = Command::new(BAREVERBS).args(["run", "/no/such program"]).output().unwrap();
    assert_eq!(output.status.code(), Some(127));
    assert!(text(&output).contains("cannot run \"/no/such program\""), "{}", text(&output));
}

#[test]
fn our_own_commands_meet_on_its_fabric_under_faults_and_share_a_capture() {
    for (model, host) in [("mlx4", 1), ("mlx5-roce", 2)] {
        let folder = tempfile::tempdir().unwrap();
        let pcap = folder.path().join("all.pcapng");
        // A loopback address of this run's own keeps its port from others'.
        let host =
            format!("127.{}.{}.{host}", std::process::id() >> 8 & 0xff, std::process::id() & 0xff);
        let script = format!(
            "$B pingpong -n 50 --bind {host} & until $B pingpong -n 50 {host}; do kill -0 $! || exit; done; wait $!"
        );
        let flags = ["-d", model, "--fault", "packet-loss,nth=9", "--pcap", pcap.to_str().unwrap()];
        let output = run(&flags, &script).output().unwrap();
        assert!(output.status.success(), "{}", text(&output));
        assert_eq!(text(&output).matches("50 round trips").count(), 2, "{}", text(&output));
        assert!(std::fs::metadata(pcap).unwrap().len() > 100 * 4096);
    }
    let output = run(&[], "$B pingpong --seed 1").output().unwrap();
    assert!(text(&output).contains("give it to `bareverbs run`"), "{}", text(&output));
}

/// Runs a server and, once it waits, a script of its clients.
fn meet(flags: &[&str], server: &str, clients: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let script = format!(
        "$B {server} >said 2>&1 & until grep -qs Waiting said; do kill -0 $! || exit; sleep 0.02; done
        {clients}; wait $!; echo \"the server gave $?\"; cat said"
    );
    text(&run(flags, &script).current_dir(&folder).output().unwrap())
}

#[track_caller]
fn assert_says(text: &str, words: &[&str]) {
    for words in words {
        assert!(text.contains(words), "expected {words:?} in {text}");
    }
}

#[test]
fn our_commands_meet_through_the_connection_manager_on_every_card() {
    for model in Model::ALL {
        let flags = ["-d", model.name(), "--fault", "packet-duplication,rate=5%"];
        assert_says(
            &meet(&flags, "rping -s -v", "$B rping -c -a localhost -C 3 -S 20 -vV"),
            &[
                "\nping data: rdma-ping-2: CDEFGH\n",
                "3 pings to 127.0.0.1:7174",
                "server gave 0",
                "server ping data: rdma-ping-0: ABCDEF\n",
                "3 pings from",
            ],
        );
        assert_says(
            &meet(&flags, "pingpong -R -n 20 --bind ::1", "$B pingpong -R -n 20 [::1]"),
            &["20 verified", "server gave 0"],
        );
        assert_says(
            &meet(&flags, "bench -R", "$B --json bench -R -q 20 -n 5 -s 64 --op send 127.0.0.1"),
            &["\"messages\":100", "server gave 0"],
        );
    }
}

#[test]
fn a_persistent_rping_outlives_clients_that_are_killed_or_are_no_rping() {
    let clients = "server=$!; c='rping -c -a 127.0.0.1'
        timeout -s KILL 0.5 $B $c; $B pingpong -R -p 7174 127.0.0.1; $B $c -p 1
        $B $c -C 5 -S 65535 & $B $c -C 6; wait $!; kill $server";
    assert_says(
        &meet(&[], "rping -s -P", clients),
        &["the peer hung up", "the peer is no rping", "nobody listens", "5 pings to", "6 pings to"],
    );
}

#[test]
fn a_fabric_that_has_ended_or_is_full_says_so() {
    let hub = Hub::new(HubOptions::new(Model::Mlx4)).unwrap();
    let place = hub.place().to_owned();
    let info =
        || text(&Command::new(BAREVERBS).arg("info").env(VARIABLE, &place).output().unwrap());
    let mut cards: Vec<_> = (0..MAX_CARDS).map(|_| hub.card().unwrap()).collect();
    assert!(matches!(hub.card(), Err(SharedError::Full)));
    assert!(info().contains("all 64 of its cards are in use"), "{}", info());
    cards.pop();
    assert!(info().contains("active"), "{}", info());
    drop((hub, cards));
    assert!(info().contains("has ended"), "{}", info());
}

/// The server of the next test, in a process of its own.
#[test]
#[ignore = "is started by another test"]
fn server() {
    let device = shared::open().unwrap();
    let (pd, cq) = (device.create_pd().unwrap(), device.create_cq(64).unwrap());
    let memory = pd.expose(BYTES, Access::REMOTE).unwrap();
    let mut listener = device
        .listen(std::env::var("AT").unwrap().parse::<Address>().unwrap(), Config::new())
        .unwrap();
    println!("ready");
    let qp = pd.create_qp(&cq, &cq, QpConfig::reliable()).unwrap();
    let accepting = listener.wait(PATIENCE).unwrap().accept(&qp, &memory.remote().to_bytes());
    let _connection = accepting.unwrap().wait(PATIENCE).unwrap();
    std::thread::sleep(PATIENCE);
}

struct Client {
    server: Child,
    qp: bareverbs::QueuePair,
    cq: bareverbs::Cq,
    pool: bareverbs::Pool,
    remote: Remote,
    _connection: bareverbs::connect::Connection,
}

impl Client {
    fn new(hub: &Hub, device: &Device, [at, to]: [&str; 2]) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--ignored", "--exact", "server", "--nocapture"]);
        let server = start(command.env(VARIABLE, hub.place()).env("AT", at));
        let (pd, cq) = (device.create_pd().unwrap(), device.create_cq(32).unwrap());
        let qp = pd.create_qp(&cq, &cq, QpConfig::reliable()).unwrap();
        // It gives up after eight times 4 ms.
        let connecting = device.connect_with(
            &qp,
            to.parse::<Address>().unwrap(),
            b"",
            Config::new().timeout(10),
        );
        let connection = connecting.unwrap().wait(PATIENCE).unwrap();
        let remote = Remote::from_bytes(*connection.data().first_chunk().unwrap());
        Self {
            server,
            qp,
            cq,
            pool: pd.create_pool(2, BYTES).unwrap(),
            remote,
            _connection: connection,
        }
    }

    fn write(&mut self, seed: u8) {
        let buf = self.pool.take_with(&vec![seed; BYTES]).unwrap();
        self.qp.post_send(Request::write(buf, self.remote)).unwrap();
    }

    fn finds(&mut self, seed: u8) {
        self.cq.wait(PATIENCE).unwrap().check().unwrap();
        self.qp
            .post_send(Request::read(self.pool.take_with(&vec![0; BYTES]).unwrap(), self.remote))
            .unwrap();
        assert!(self.cq.wait(PATIENCE).unwrap().success().unwrap().data() == vec![seed; BYTES]);
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.server.kill().and_then(|()| self.server.wait()).unwrap();
    }
}

#[test]
fn a_stopped_process_loses_nothing_and_a_killed_one_is_a_pulled_cable() {
    for &model in Model::ALL {
        let hub = Hub::new(HubOptions::new(model)).unwrap();
        let device = hub.card().unwrap().open().unwrap();
        let mut slow = Client::new(&hub, &device, ["0.0.0.0:1", "127.0.0.9:1"]);
        let mut other = Client::new(&hub, &device, ["[::]:2", "[::1]:2"]);
        assert_eq!(
            device.listen(([0, 0, 0, 0], 1), Config::new()).err(),
            Some(Error::InUse("port"))
        );

        signal(&slow.server, Signal::STOP);
        let stopped = rustix::process::WaitOptions::UNTRACED;
        rustix::process::waitpid(Some(Pid::from_child(&slow.server)), stopped).unwrap();
        slow.write(1);
        other.write(2);
        other.finds(2);
        assert_eq!(
            slow.cq.wait(Duration::from_millis(150)).unwrap_err().kind(),
            ErrorKind::TimedOut
        );
        signal(&slow.server, Signal::CONT);
        slow.finds(1);

        slow.server.kill().and_then(|()| slow.server.wait()).unwrap();
        slow.write(3);
        assert_eq!(slow.cq.wait(PATIENCE).unwrap().status(), Status::RetryExceeded, "{model}");
        slow.qp.reset(&mut slow.cq).unwrap();
        let refused = device.connect(&slow.qp, ([127, 0, 0, 1], 1), b"").err();
        assert_eq!(refused, Some(Refusal::NobodyListens.into()));
        drop(Client::new(&hub, &device, ["0.0.0.0:1", "127.0.0.1:1"]));
    }
}
