//! `bareverbs serve`, run as a user runs it.
#![cfg(target_os = "linux")]

use std::fs;
use std::io::{BufRead, BufReader, Lines, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use vfio_user::Client;

fn serve(folder: &Path, args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bareverbs"));
    command.arg("serve").args(args).current_dir(folder);
    command
}

/// VFIO's number for configuration space.
const CONFIG_REGION: u32 = 7;

struct Serving(Child, Lines<BufReader<ChildStdout>>);

impl Serving {
    fn start(folder: &Path, args: &[&str]) -> Self {
        let mut child =
            serve(folder, args).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        Self(child, lines)
    }

    fn event(&mut self) -> Value {
        serde_json::from_str(&self.1.next().unwrap().unwrap()).unwrap()
    }

    /// How often each of its threads has run, and whether it sleeps.
    fn activity(&self) -> Vec<String> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.0.id())).unwrap();
        let describe = |thread: &Path| {
            let status = fs::read_to_string(thread.join("status")).unwrap();
            let lines =
                status.lines().filter(|l| l.contains("ctxt_switches") || l.starts_with("State"));
            lines.collect()
        };
        threads.map(|thread| describe(&thread.unwrap().path())).collect()
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn it_serves_each_card_and_logs_violations_by_name() {
    let folder = tempfile::tempdir().unwrap();
    let cards = ["--device", "model:mlx4", "--socket", "a", "--device", "MLX4,Ports=2,cqe=32"];
    let mut server =
        Serving::start(folder.path(), &[&cards[..], &["--socket", "b", "--json"]].concat());
    let ready = server.event();
    assert_eq!(ready["event"], "ready");
    assert_ne!(ready["cards"][0]["guid"], ready["cards"][1]["guid"]);

    let mut guest = Client::new(&folder.path().join("b")).unwrap();
    guest.region_write(0, 0, &[0; 4]).unwrap();
    drop(guest);
    assert_eq!(server.event(), json!({ "event": "connected", "socket": "b" }));
    assert_eq!(server.event()["rule"], "bar-disabled");
    assert_eq!(server.event(), json!({ "event": "disconnected", "socket": "b" }));

    kill_process(Pid::from_child(&server.0), Signal::TERM).unwrap();
    assert!(server.0.wait().unwrap().success());
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0, "the sockets are gone");
}

#[test]
fn a_guest_meets_its_faults_and_the_server_says_so_as_it_ends() {
    let folder = tempfile::tempdir().unwrap();
    let args = ["--json", "-d", "mlx4", "--socket", "a", "--fault", "removal,nth=2", "--pcap", "w"];
    let mut server = Serving::start(folder.path(), &args);
    server.event();
    let mut guest = Client::new(&folder.path().join("a")).unwrap();
    let vendors = [[0; 2]; 3].map(|mut bytes| {
        guest.region_read(CONFIG_REGION, 0, &mut bytes).unwrap();
        u16::from_le_bytes(bytes)
    });
    assert_eq!(vendors, [0x15b3, 0xffff, 0xffff]);
    assert_eq!(server.event()["event"], "connected");
    kill_process(Pid::from_child(&server.0), Signal::TERM).unwrap();
    assert_eq!(server.event()["faults"], json!([{ "fault": "removal", "times": 1 }]));
    assert!(fs::read(folder.path().join("w")).unwrap().starts_with(b"\n\r\r\n"));
}

#[test]
fn the_printed_flags_survive_a_shell() {
    let (folder, name) = (tempfile::tempdir().unwrap(), r#"it's "$HOME""#);
    let mut server = Serving::start(folder.path(), &["--device", "mlx4", "--socket", name]);
    let lines = server.1.by_ref().map(Result::unwrap).take_while(|line| line != "Ready.");
    let flags: Vec<_> = lines.filter(|line| line.starts_with("  -")).collect();
    let script = format!("printf '%s\\n' {}", flags.join("\n"));
    let words = Command::new("sh").args(["-c", &script]).output().unwrap().stdout;
    let device: Value = serde_json::from_str(&words.lines().last().unwrap().unwrap()).unwrap();
    let socket = folder.path().canonicalize().unwrap().join(name);
    assert_eq!(device["socket"]["path"], socket.to_str().unwrap());
}

#[test]
fn a_wire_is_offered_to_qemu_and_its_peer_is_reported() {
    let folder = tempfile::tempdir().unwrap();
    let args = ["--json", "-d", "bnxt_re", "--socket", "a", "--wire", "w"];
    let mut server = Serving::start(folder.path(), &args);
    assert!(server.event()["qemu"].as_array().unwrap().contains(&json!("-netdev")));
    drop(UnixStream::connect(folder.path().join("w")).unwrap());
    assert_eq!(server.event(), json!({ "event": "connected", "socket": "w" }));
    assert_eq!(server.event(), json!({ "event": "disconnected", "socket": "w" }));
}

#[test]
fn a_malformed_greeting_is_refused_with_nothing_on_standard_error() {
    let folder = tempfile::tempdir().unwrap();
    // As long a path as its refusal says that a socket's may be.
    let name = "a".repeat(107);
    let longer = serve(folder.path(), &["-d", "mlx4", "--socket", &(name.clone() + "a")]).output();
    assert!(String::from_utf8(longer.unwrap().stderr).unwrap().contains("107 at most"));
    let mut server = Serving::start(folder.path(), &["--json", "-d", "mlx4", "--socket", &name]);
    assert_eq!(server.event()["event"], "ready");
    let short = folder.path().join("short");
    std::os::unix::fs::symlink(&name, &short).unwrap();

    let header = [&[0; 2][..], &1u16.to_ne_bytes(), &24u32.to_ne_bytes(), &[0; 12]].concat();
    let mut stranger = UnixStream::connect(&short).unwrap();
    stranger.write_all(&[&header[..], b"text"].concat()).unwrap();
    assert_eq!(server.event()["event"], "refused");
    Client::new(&short).unwrap();
    kill_process(Pid::from_child(&server.0), Signal::TERM).unwrap();
    let mut errors = String::new();
    server.0.stderr.take().unwrap().read_to_string(&mut errors).unwrap();
    assert_eq!(errors, "");
}

#[test]
fn an_idle_server_never_wakes() {
    let folder = tempfile::tempdir().unwrap();
    let mut server = Serving::start(folder.path(), &["--json", "-d", "mlx4", "--socket", "a"]);
    server.event();
    let mut guest = Client::new(&folder.path().join("a")).unwrap();
    guest.reset().unwrap();
    // A busy machine may take a while to let it settle, but a poller would never be still.
    let still = (0..30).any(|_| {
        let before = server.activity();
        sleep(Duration::from_secs(1));
        before == server.activity() && before.iter().all(|thread| thread.contains("sleeping"))
    });
    assert!(still);
}

#[test]
fn a_bad_command_line_names_its_cause() {
    let folder = tempfile::tempdir().unwrap();
    let cases: [(&[&str], &str); 9] = [
        (&["-d", "mlx9", "--socket", "a"], "model:mlx4"),
        (&["-d", "mlx4,ports=3", "--socket", "a"], "ports are 1 to 2"),
        (&["-d", "bnxt_re,ports=3", "--socket", "a"], "ports are 1 to 1"),
        (&["-d", "mlx4,ports=0", "--socket", "a"], "ports are 1 to 2"),
        (&["-d", "mlx4", "-d", "mlx4", "--socket", "a"], "one --socket"),
        (&["-d", "bnxt_re", "--socket", "a", "--wire", "a"], "cannot lead a wire"),
        (&["-d", "bnxt_re", "--socket", "a", "--fault", "allocation,nth=1"], "guest"),
        (&["-d", "mlx4", "--socket", "missing/a"], "No such file"),
        (&["-d", "mlx4", "--socket", "a", "-d", "mlx4", "--socket", "./a"], "already listening"),
    ];
    for (args, cause) in cases {
        let output = serve(folder.path(), args).output().unwrap();
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && error.contains(cause), "{args:?}: {error}");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}
