//! Our driver's side: the objects of the guest's programs, with their attributes.

use std::time::Duration;

use anyhow::{Result, ensure};
use bareverbs::{
    Access, Connected, Device, Features, Gid, Lid, Migration, Mtu, QpAttributes, QpConfig,
    QpControl, QpState, WindowKind,
};
use bareverbs_model::{CardSpec, Fabric};

use super::Row;
use super::fields::{Sent, Trace};

/// The Q_Key of `ibv_ud_pingpong`.
const QKEY: u32 = 0x1111_1111;

pub fn trace(row: &Row) -> Result<Trace> {
    let card = Fabric::new().add(
        CardSpec::new(row.model).early_firmware(row.early_firmware).blueflame(!row.early_firmware),
    )?;
    live(Device::open(card.host()?)?)?;
    let violations = card.take_violations();
    ensure!(violations.is_empty(), "our driver broke the card's rules: {violations:?}");

    let mut trace = Trace::default();
    for command in card.take_commands() {
        let (opcode, variant, modifier) =
            (command.opcode, command.op_modifier, command.input_modifier);
        let sent = Sent { opcode, variant, modifier, input: command.input, inbox: &command.inbox };
        trace.add((row.take_apart)(&sent)?);
    }
    Ok(trace)
}

fn connect<T: Connected>(qp: &QpControl<T>, chosen: QpAttributes) -> Result<()> {
    Ok(qp.connect_with(&qp.endpoint()?, &chosen.mtu(Mtu::B1024))?)
}

fn live(device: Device) -> Result<()> {
    device.wait_until_active(1, Duration::from_secs(1))?;
    let (pd, mut cq) = (device.create_pd()?, device.create_raw_cq(501)?);
    let _region = pd.allocate(4096, Access::LOCAL_WRITE)?;
    let offers = |feature| device.info().features.contains(feature);
    let windows = [
        (Features::WINDOWS_TYPE_1, WindowKind::Type1),
        (Features::WINDOWS_TYPE_2, WindowKind::Type2),
    ];
    let windows = windows.into_iter().filter(|it| offers(it.0));
    let _windows: Vec<_> = windows.map(|it| pd.create_window(it.1)).collect::<Result<_, _>>()?;
    let (none, closed) = (QpAttributes::new(), Access::empty());
    let one_read = none.reads_in(1).reads_out(1);

    let reliable =
        pd.create_qp(&cq, &cq, QpConfig::reliable().send_depth(1).recv_depth(500).access(closed))?;
    connect(&reliable, one_read)?;
    reliable.query()?;
    if offers(Features::SEND_DRAIN) {
        reliable.modify(QpState::SendDrained, &none.notify_drained(true))?;
    }
    reliable.modify(QpState::ReadyToSend, &none)?;
    if offers(Features::PATH_MIGRATION) {
        reliable.modify(QpState::ReadyToSend, &none.migration(Migration::Migrated))?;
    }
    reliable.modify(QpState::Error, &none)?;
    if offers(Features::UNRELIABLE) {
        let config = QpConfig::unreliable().send_depth(1).recv_depth(500).access(closed);
        connect(&*pd.create_qp(&cq, &cq, config)?, none)?;
    }
    let datagrams =
        pd.create_qp(&cq, &cq, QpConfig::datagram(QKEY).send_depth(1).recv_depth(500))?;
    datagrams.activate()?;
    if offers(Features::MULTICAST) {
        datagrams.attach(Gid([0xff; 16]), Lid(0xc001))?;
    }

    let srq = pd.create_raw_srq(16)?;
    srq.set_limit(1)?;
    srq.limit()?;
    let sharing =
        pd.create_qp_with_srq(&cq, &cq, &srq, QpConfig::reliable().send_depth(1).access(closed))?;
    connect(&sharing, one_read)?;

    cq.resize(1000)?;
    if !offers(Features::XRC) {
        return Ok(());
    }
    let domain = device.create_xrc_domain()?;
    let _xrc_srq = pd.create_xrc_srq(&domain, &cq, 1)?;
    connect(&*domain.create_receiver(QpConfig::xrc())?, none.reads_in(1))?;
    connect(
        &*pd.create_qp(&cq, &cq, QpConfig::xrc().send_depth(1).access(closed))?,
        none.reads_out(1),
    )
}
