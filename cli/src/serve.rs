//! `bareverbs serve`: software cards for virtual machines.

use std::fs::File;
use std::io::{self, LineWriter, Write};
use std::path::PathBuf;
use std::sync::mpsc;

use anyhow::{Context, Result, ensure};
use bareverbs_model::serve::{Event, Server};
use bareverbs_model::{Card, CardSpec, Command, FabricOptions, Fault};
use serde_json::{Value, json};

use crate::lab::{self, Lab};

/// A card reaches the guest's memory only if QEMU shares it.
const QEMU_MEMORY: [&str; 4] =
    ["-machine", "memory-backend=ram", "-object", "memory-backend-memfd,id=ram,size=2G,share=on"];

/// Events that may wait to be printed. Past this, guests wait for the reader instead.
const BACKLOG: usize = 1024;

/// The command line of `bareverbs serve`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// A card to serve, such as model:mlx4. Repeat it, and --socket, for more cards on one fabric
    ///
    /// Options follow the name after commas: ports=N (default 1; 2 if the card has two), cqe=32|64 (the largest
    /// completion entry on offer; default 64), blueflame=on|off (default on), firmware=early|late
    /// (of an mlx5 card; default late), cable1= and cable2=ethernet|infiniband (of model:mlx4-roce), and
    /// harsh, which spoils all that Linux's drivers do not rely on.
    #[arg(short, long, required = true, value_name = "MODEL")]
    device: Vec<CardSpec>,
    /// Where that card's Unix socket goes
    #[arg(long, required = true, value_name = "PATH")]
    socket: Vec<PathBuf>,
    /// Leave InfiniBand ports to a real subnet manager in a guest, such as opensm
    #[arg(long)]
    no_sm: bool,
    /// Join the Ethernet cards to a QEMU stream netdev, through a Unix socket at this path
    #[arg(long, value_name = "PATH")]
    wire: Option<PathBuf>,
    /// Write every firmware command to this file, as one JSON object a line
    #[arg(long, value_name = "FILE")]
    command_log: Option<PathBuf>,
    #[command(flatten)]
    lab: lab::Args,
}

/// Serves until it is interrupted.
pub fn run(args: &Args, json: bool) -> Result<()> {
    let (devices, sockets) = (args.device.len(), args.socket.len());
    ensure!(
        devices == sockets,
        "each --device needs one --socket, but there are {devices} and {sockets}"
    );

    ensure!(
        args.lab.fault.iter().all(|spec| spec.fault != Fault::Allocation),
        "--fault allocation cannot strike, because a guest allocates its own memory"
    );

    // `None` asks to stop. An event without a card's GUID is the wire's.
    let (sender, events) = mpsc::sync_channel(BACKLOG);
    let (stop, from_wire) = (sender.clone(), sender.clone());
    ctrlc::set_handler(move || drop(stop.send(None)))?;
    let mut lab = Lab::new(&args.lab, FabricOptions::new().subnet_manager(!args.no_sm), devices)?;
    let mut server = Server::new(&lab.fabric, move |card, event| {
        drop(sender.send(Some((Some(card.guid()), event))))
    })?;
    let mut cards = Vec::new();
    for (&spec, socket) in args.device.iter().zip(&args.socket) {
        let context = || format!("cannot serve a card at {socket:?}");
        let path = socket.to_str().context("QEMU needs the path in UTF-8").with_context(context)?;
        cards.push(Served { card: server.add(spec, socket).with_context(context)?, socket: path });
    }
    let mut wire = None;
    if let Some(socket) = &args.wire {
        let context = || format!("cannot lead a wire to {socket:?}");
        wire = Some(socket.to_str().context("QEMU needs the path in UTF-8").with_context(context)?);
        let report = move |event| drop(from_wire.send(Some((None, event))));
        server.add_wire(socket, report).with_context(context)?;
    }
    // After the sockets, so that a second server's refusal leaves the first one's log alone.
    let create = |path| File::create(path).with_context(|| format!("cannot create {path:?}"));
    let mut commands = args.command_log.as_ref().map(create).transpose()?.map(LineWriter::new);
    lab.start_capture()?;

    let mut out = io::stdout();
    announce(&mut out, &cards, wire, json)?;
    while let Some((guid, event)) = events.recv()? {
        let card = cards.iter().find(|served| Some(served.card.guid()) == guid);
        let socket = card.map(|card| card.socket).or(wire).context("an event came from no card")?;
        if let Event::Command(command) = event {
            if let Some(file) = &mut commands {
                let line = describe_command(socket, &command);
                writeln!(file, "{line}").context("cannot write the command log")?;
            }
        } else if let Some((text, mut object)) = describe(&event) {
            object["socket"] = socket.into();
            match json {
                true => writeln!(out, "{object}")?,
                false => writeln!(out, "{}: {text}", socket.escape_debug())?,
            }
        }
    }
    match lab.finish(Ok(()))? {
        ((), faults) if faults.is_empty() => {}
        ((), faults) if json => {
            writeln!(out, "{}", json!({ "event": "faults", "faults": faults }))?
        }
        ((), faults) => writeln!(out, "{faults}")?,
    }
    Ok(())
}

struct Served<'a> {
    card: Card,
    socket: &'a str,
}

/// QEMU may run in another folder, but a socket's path has to stay short.
fn path_for_qemu(socket: &str) -> Result<String> {
    let absolute = std::path::absolute(socket)?;
    let fits = std::os::unix::net::SocketAddr::from_pathname(&absolute).is_ok();
    Ok(absolute.to_str().filter(|_| fits).unwrap_or(socket).into())
}

fn announce(
    out: &mut impl Write,
    cards: &[Served<'_>],
    wire: Option<&str>,
    json: bool,
) -> Result<()> {
    let mut qemu = QEMU_MEMORY.map(String::from).to_vec();
    for Served { card, socket } in cards {
        let path = path_for_qemu(socket)?;
        let mut device =
            json!({ "driver": "vfio-user-pci", "socket": { "type": "unix", "path": path } });
        if card.model().has_receive_doorbell() {
            // Its receives exist only once their doorbell has come, which a peer must not overtake.
            device["x-no-posted-writes"] = true.into();
        }
        qemu.extend(["-device".into(), device.to_string()]);
    }
    if let Some(socket) = wire {
        let address = json!({ "type": "unix", "path": path_for_qemu(socket)? });
        let netdev = json!({ "type": "stream", "id": "wire", "addr": address }).to_string();
        qemu.extend(
            ["-netdev", &netdev, "-device", "virtio-net-pci,netdev=wire"].map(String::from),
        );
    }
    if json {
        let describe = |Served { card, socket }: &Served<'_>| json!({ "device": card.model().name(), "guid": card.guid().to_string(), "socket": socket });
        let cards: Vec<Value> = cards.iter().map(describe).collect();
        return Ok(writeln!(out, "{}", json!({ "event": "ready", "cards": cards, "qemu": qemu }))?);
    }
    for Served { card, socket } in cards {
        writeln!(out, "Serving {} ({}) at {}", card.model(), card.guid(), socket.escape_debug())?;
    }
    writeln!(out, "Add these flags to QEMU 10.1 or later; size= is the guest's memory:")?;
    let quote = |value: &str| format!("'{}'", value.replace('\'', r"'\''"));
    let lines: Vec<_> = qemu.chunks(2).map(|f| format!("  {} {}", f[0], quote(&f[1]))).collect();
    Ok(writeln!(out, "{}\nReady.", lines.join(" \\\n"))?)
}

/// An event as text, and as JSON.
fn describe(event: &Event) -> Option<(String, Value)> {
    Some(match event {
        Event::Connected => ("a guest connected".into(), json!({ "event": "connected" })),
        Event::Disconnected => ("the guest left".into(), json!({ "event": "disconnected" })),
        Event::Violation(violation) => (
            format!("violation: {violation}"),
            json!({ "event": "violation", "rule": violation.rule().name(), "detail": violation.detail() }),
        ),
        Event::Refused(reason) => {
            (format!("refused: {reason}"), json!({ "event": "refused", "reason": reason }))
        }
        _ => return None,
    })
}

fn describe_command(socket: &str, command: &Command) -> Value {
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    // JSON's numbers lose the low bits of an address.
    json!({
        "socket": socket,
        "name": command.name,
        "opcode": command.opcode,
        "op_modifier": command.op_modifier,
        "input_modifier": command.input_modifier,
        "input": format!("{:#x}", command.input),
        "inbox": hex(&command.inbox),
        "output": format!("{:#x}", command.output),
        "outbox": hex(&command.outbox),
        "status": command.status,
    })
}
