//! The vfio-user server, as a virtual machine monitor sees it.
#![cfg(all(feature = "serve", target_os = "linux"))]

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use bareverbs::mlx4::layout::{COMMAND_REGISTER, OWNERSHIP_REGISTER};
use bareverbs_model::serve::{Event, ServeError, Server};
use bareverbs_model::{Fabric, Model, Rule};
use rustix::fs::{MemfdFlags, SealFlags};
use tempfile::TempDir;
use vfio_user::Client;

const CONFIG: u32 = 7;
const PATIENCE: Duration = Duration::from_secs(60);
const RAM: u64 = 0x10_0000;
const RAM_SIZE: u64 = 0x4000;

struct Bench {
    server: Server,
    events: Receiver<Event>,
    socket: PathBuf,
    folder: TempDir,
}

impl Bench {
    fn new(model: Model) -> Self {
        let (sender, events) = mpsc::channel();
        let mut server = Server::new(&Fabric::new(), move |_, e| drop(sender.send(e))).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("card");
        server.add(model, &socket).unwrap();
        Self { server, events, socket, folder }
    }

    /// A guest that has placed BAR 0 and 2, and turned the card on.
    fn guest(&self) -> Client {
        let mut guest = Client::new(&self.socket).unwrap();
        for (offset, value) in [(0x10, 0xc000_0000u32), (0x18, 0xd000_0000), (0x04, 6)] {
            guest.region_write(CONFIG, offset, &value.to_le_bytes()).unwrap();
        }
        guest
    }

    fn expect<T>(&self, mut wanted: impl FnMut(Event) -> Option<T>) -> T {
        loop {
            if let Some(found) = wanted(self.events.recv_timeout(PATIENCE).unwrap()) {
                return found;
            }
        }
    }

    fn refusal(&self) -> String {
        self.expect(|event| if let Event::Refused(reason) = event { Some(reason) } else { None })
    }
}

fn read32(guest: &mut Client, region: u32, offset: u64) -> u32 {
    let mut word = [0; 4];
    guest.region_read(region, offset, &mut word).unwrap();
    u32::from_le_bytes(word)
}

fn ram(seals: SealFlags) -> File {
    let file = File::from(rustix::fs::memfd_create("ram", MemfdFlags::ALLOW_SEALING).unwrap());
    file.set_len(RAM_SIZE).unwrap();
    rustix::fs::fcntl_add_seals(&file, seals).unwrap();
    file
}

/// Takes an mlx4 card, and has it write the answer to `QUERY_FW` at `RAM`.
fn query_firmware(guest: &mut Client) {
    const GO_WITH_TOGGLE: u32 = 1 << 23 | 1 << 21;
    assert_eq!(read32(guest, 0, OWNERSHIP_REGISTER as u64), 0, "the card is free");
    for (index, word) in
        [0, 0, 0, 0, RAM as u32, 0xffff_0000, GO_WITH_TOGGLE | 4].iter().enumerate()
    {
        let offset = COMMAND_REGISTER as u64 + 4 * index as u64;
        guest.region_write(0, offset, &word.to_be_bytes()).unwrap();
    }
}

#[test]
fn each_guest_finds_a_fresh_card_that_writes_its_own_memory() {
    let bench = Bench::new(Model::Mlx4);
    for _ in 0..2 {
        let (mut guest, ram) = (bench.guest(), ram(SealFlags::SHRINK));
        assert_eq!(read32(&mut guest, CONFIG, 0), 0x1003_15b3);
        guest.dma_map(0, RAM, RAM_SIZE, ram.as_raw_fd()).unwrap();
        query_firmware(&mut guest);
        let command = bench.expect(|event| match event {
            Event::Command(command) => Some(command),
            Event::Connected => None,
            other => panic!("{other:?}"),
        });
        let mut answer = vec![0; command.outbox.len()];
        ram.read_exact_at(&mut answer, 0).unwrap();
        assert_eq!((command.status, &answer), (0, &command.outbox));
        assert!(answer.iter().any(|&byte| byte != 0));
        drop(guest);
        bench.expect(|event| matches!(event, Event::Disconnected).then_some(()));
    }
}

#[test]
fn memory_that_was_taken_back_is_out_of_reach() {
    let (bench, ram) = (Bench::new(Model::Mlx4), ram(SealFlags::SHRINK));
    let takers: [fn(&Bench, Client) -> Client; 2] = [
        |_, mut guest| guest.dma_unmap(RAM, RAM_SIZE).map(|()| guest).unwrap(),
        |bench, guest| {
            drop(guest);
            bench.guest()
        },
    ];
    for take_back in takers {
        let mut guest = bench.guest();
        guest.dma_map(0, RAM, RAM_SIZE, ram.as_raw_fd()).unwrap();
        query_firmware(&mut take_back(&bench, guest));
        let rule =
            bench.expect(|e| if let Event::Violation(v) = e { Some(v.rule()) } else { None });
        assert_eq!(rule, Rule::DmaUnmapped);
    }
    let mut bytes = vec![1; RAM_SIZE as usize];
    ram.read_exact_at(&mut bytes, 0).unwrap();
    assert!(bytes.iter().all(|&byte| byte == 0));
}

#[test]
fn a_truncated_mapping_is_refused_and_harms_nothing() {
    let bench = Bench::new(Model::Mlx4);
    let (mut guest, shrinking, short) =
        (bench.guest(), ram(SealFlags::empty()), ram(SealFlags::SHRINK));
    // The client does not look at the error in the reply.
    let _ = guest.dma_map(RAM_SIZE, RAM, RAM_SIZE, short.as_raw_fd());
    assert!(bench.refusal().contains("of its file"));
    let _ = guest.dma_map(0, RAM, RAM_SIZE, shrinking.as_raw_fd());
    assert!(bench.refusal().contains("could shrink"));
    shrinking.set_len(0).unwrap();
    query_firmware(&mut guest);
    assert_eq!(read32(&mut guest, CONFIG, 0), 0x1003_15b3);
}

#[test]
fn a_device_reset_undoes_what_the_guest_set() {
    for &model in Model::ALL {
        let bench = Bench::new(model);
        let mut guest = bench.guest();
        assert_eq!(read32(&mut guest, CONFIG, 0x04) & 6, 6);
        guest.reset().unwrap();
        assert_eq!(read32(&mut guest, CONFIG, 0x04) & 6, 0);
    }
}

#[test]
fn a_function_level_reset_keeps_the_bars_that_the_monitor_emulates() {
    const DEVICE_CONTROL: u64 = 0x68;
    let bench = Bench::new(Model::Mlx4);
    let mut guest = bench.guest();
    guest.region_write(CONFIG, DEVICE_CONTROL, &0x8000u16.to_le_bytes()).unwrap();
    assert_eq!(read32(&mut guest, CONFIG, 0x04) & 6, 0);
    assert_eq!(read32(&mut guest, CONFIG, 0x10) & !0xf, 0xc000_0000);
}

#[test]
fn no_access_brings_the_server_down() {
    for &model in Model::ALL {
        let bench = Bench::new(model);
        let (mut guest, ram) = (bench.guest(), ram(SealFlags::SHRINK));
        guest.dma_map(0, 0, RAM_SIZE, ram.as_raw_fd()).unwrap();
        let ids = read32(&mut guest, CONFIG, 0);
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..3000 {
            let region = [0, 0, 2, 2, random.u32(..CONFIG), 8][random.usize(..6)];
            let size = guest.region(region).unwrap().size;
            let near = [0, COMMAND_REGISTER as u64, size, random.u64(..=size), u64::MAX - 16];
            let offset = near[random.usize(..5)].wrapping_add(random.u64(..8) * random.u64(1..=4));
            let mut data = vec![0; [0, 1, 3, 4, 4, 4, 8, 64, 4096][random.usize(..9)]];
            random.fill(&mut data);
            guest.region_write(region, offset, &data).unwrap();
            guest.region_read(region, offset, &mut data).unwrap();
        }
        guest.reset().unwrap();
        assert_eq!(read32(&mut guest, CONFIG, 0), ids);
        assert!(bench.events.try_iter().any(|event| matches!(event, Event::Violation(_))));
    }
}

const VERSION: u16 = 1;
const DMA_MAP: u16 = 2;
const REGION_READ: u16 = 9;
const REGION_WRITE: u16 = 10;

/// A vfio-user message whose header claims `size` bytes.
fn message(command: u16, size: u32, body: &[u8]) -> Vec<u8> {
    [&[0, 0][..], &command.to_ne_bytes(), &size.to_ne_bytes(), &[0; 8], body].concat()
}

fn greeting(json: &[u8]) -> Vec<u8> {
    message(VERSION, 20 + json.len() as u32, &[&[0; 4], json].concat())
}

fn access(command: u16, count: u32) -> Vec<u8> {
    let body = [&0u64.to_ne_bytes()[..], &CONFIG.to_ne_bytes(), &count.to_ne_bytes()].concat();
    message(command, 32, &body)
}

/// Sends bytes as they are, and does not hang up.
fn send_raw(bench: &Bench, bytes: &[u8]) -> UnixStream {
    let mut stream = UnixStream::connect(&bench.socket).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(bytes).unwrap();
    stream
}

#[test]
fn a_malformed_message_is_named_and_ends_only_its_own_connection() {
    let bench = Bench::new(Model::Mlx4);
    let greeted = |bytes: Vec<u8>| [greeting(b"{}\0"), bytes].concat();
    for (bytes, cause) in [
        (greeting(b"text"), "JSON"),
        (greeting(b"{}\0{}\0"), "JSON"),
        (greeting(b"[1\0"), "JSON"),
        (message(VERSION, 0, b""), "claims 0 bytes"),
        (message(VERSION, 16, b""), "too short"),
        (message(VERSION, u32::MAX, b""), "claims 4294967295 bytes"),
        (message(VERSION, 20, &[0xff; 4]), "version 65535"),
        (b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n".into(), "not a vfio-user greeting"),
        (vec![0; 64], "not a vfio-user greeting"),
        (access(REGION_READ, 4), "not a vfio-user greeting"),
        (greeted(message(REGION_READ, 15, b"")), "claims 15 bytes"),
        (greeted(message(DMA_MAP, 20, &[0; 4])), "too short"),
        (greeted(access(REGION_WRITE, u32::MAX)), "too short"),
        (b"hello\n".into(), "stopped half way"),
    ] {
        let mut stream = send_raw(&bench, &bytes);
        let reason = bench.refusal();
        assert!(reason.contains(cause), "{}: {reason}", bytes.escape_ascii());
        // A connection that is dropped with unread input is reset.
        let end = stream.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
        assert!(matches!(end, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)), "{end:?}");
    }
    assert_eq!(read32(&mut bench.guest(), CONFIG, 0), 0x1003_15b3);
}

#[test]
fn an_access_may_be_as_large_as_the_greeting_says_and_no_larger() {
    let bench = Bench::new(Model::Mlx4);
    let reads = [4097, 1 << 30, 4096].map(|count| access(REGION_READ, count)).concat();
    let mut stream = send_raw(&bench, &[greeting(b"{}\0"), reads].concat());
    let mut reply = || {
        let mut header = [0; 16];
        stream.read_exact(&mut header).unwrap();
        let mut body = vec![0; u32::from_ne_bytes(header.as_chunks().0[1]) as usize - 16];
        stream.read_exact(&mut body).map(|()| body).unwrap()
    };
    let greeting = String::from_utf8(reply()).unwrap();
    assert!(greeting.contains(r#""max_data_xfer_size":4096"#), "{greeting}");
    assert_eq!([(); 3].map(|()| reply().len()), [0, 0, 16 + 4096]);
    assert!(bench.refusal().contains("limit of 4096"));
}

#[test]
fn a_socket_is_private_and_goes_with_its_server() {
    let Bench { server, socket, events, folder: _folder } = Bench::new(Model::Mlx4);
    assert_eq!(fs::metadata(&socket).unwrap().permissions().mode() & 0o777, 0o600);
    drop(server);
    assert!(!socket.exists());
    let end = events.recv_timeout(PATIENCE).unwrap_err();
    assert_eq!(end, mpsc::RecvTimeoutError::Disconnected, "every thread has ended");
}

#[test]
fn only_a_stale_socket_is_replaced() {
    let mut bench = Bench::new(Model::Mlx4);
    let [stale, file, long] =
        ["stale", "file", &"x".repeat(108)].map(|n| bench.folder.path().join(n));
    drop(UnixListener::bind(&stale).unwrap());
    bench.server.add(Model::Mlx4, &stale).unwrap();
    assert_eq!(read32(&mut Client::new(&stale).unwrap(), CONFIG, 0), 0x1003_15b3);

    fs::write(&file, "precious").unwrap();
    let mut add = |path| bench.server.add(Model::Mlx4, path).unwrap_err();
    assert!(matches!(add(&file), ServeError::NotASocket));
    assert!(matches!(add(&bench.socket), ServeError::InUse));
    assert!(matches!(add(&long), ServeError::PathTooLong(_)));
    assert_eq!(fs::read(&file).unwrap(), b"precious");
    assert_eq!(read32(&mut bench.guest(), CONFIG, 0), 0x1003_15b3);
}
