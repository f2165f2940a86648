//! Whatever goes wrong, the card is stopped and nothing is leaked.

use bareverbs::hal::Platform;
use bareverbs::mlx4::layout::{OWNERSHIP_REGISTER, Opcode, SEMAPHORE_REGISTER, Status};
use bareverbs::{ErrorKind, Gid, Lid, WindowKind};

use super::*;

pub const REFUSAL: Fault = Fault::CommandStatus { opcode: None, status: Status::BAD_PARAMETER.0 };
const HANG: Fault = Fault::CommandHang { opcode: None };

/// Has `fault` strike at each of its occasions in `run`, one at a time, and returns each outcome.
/// After each, nothing may be held and the card must open again.
pub fn at_each_step(
    model: Model,
    fault: Fault,
    run: impl Fn(&Card) -> Result<(), Error>,
) -> Vec<Result<(), Error>> {
    let mut outcomes = Vec::new();
    for step in 1.. {
        let ports = if MLX5_MODELS.contains(&model) { 1 } else { 2 };
        let card = plug(CardSpec::new(model).ports(ports).firmware_pages(65));
        card.inject(fault, When::Nth(step));
        let outcome = run(&card);
        assert_clean(&card, (model, fault, step, outcome));
        if card.faults_fired() == 0 {
            assert_eq!(outcome, Ok(()));
            break;
        }
        card.clear_faults();
        drop(open(&card));
        assert_clean(&card, (model, fault, step, "again"));
        outcomes.push(outcome);
    }
    assert!(outcomes.len() > 25, "only {} steps", outcomes.len());
    outcomes
}

/// Opens the card, and lets no fault strike after that.
pub fn just_open(card: &Card) -> Result<(), Error> {
    try_open(card, &Profile::small()).map(|_device| card.clear_faults())
}

/// Opens the card, makes one of everything, and closes it.
fn whole_life(card: &Card) -> Result<(), Error> {
    let device = try_open(card, &Profile::small())?;
    let (pd, mut cq) = (device.create_pd()?, device.create_cq(100)?);
    cq.resize(200)?;
    let mut memory = [0; 100];
    // SAFETY: the region is dropped first, and no request names it.
    let _region = unsafe { pd.register(memory.as_mut_slice().into(), Access::LOCAL_WRITE) }?;
    let mut exposed = pd.expose(100, Access::REMOTE_READ)?;
    if offers(&device, Features::REREGISTER) {
        exposed.set_access(Access::REMOTE_WRITE)?;
    }
    let window = || pd.create_window(WindowKind::Type2);
    let _window = offers(&device, Features::WINDOWS_TYPE_2).then(window).transpose()?;
    if device.port(1)?.link_layer == bareverbs::LinkLayer::InfiniBand {
        pd.create_address(&bareverbs::Path::new(1, Lid(1)))?;
    }
    let srq = pd.create_srq(8)?;
    let shared = pd.create_qp_with_srq(&cq, &cq, &srq, QpConfig::reliable())?;
    shared.connect(&shared.endpoint()?)?;
    let datagrams = pd.create_qp(&cq, &cq, QpConfig::datagram(1))?;
    if offers(&device, Features::MULTICAST) {
        datagrams.attach(Gid([0xff; 16]), Lid(0xc001))?;
    }
    if !offers(&device, Features::XRC) {
        return Ok(());
    }
    let domain = device.create_xrc_domain()?;
    let receiver = domain.create_receiver(QpConfig::xrc())?;
    domain.open_receiver(receiver.qpn()).map(drop)
}

#[test]
fn a_refused_command_of_bring_up_is_named_and_undoes_those_before_it() {
    for &model in HCR_MODELS {
        let outcomes = at_each_step(model, REFUSAL, just_open);
        // Old mlx4 firmware refuses `MOD_STAT_CFG`, so that one is let pass.
        let passed = outcomes.iter().filter(|outcome| outcome.is_ok()).count();
        assert_eq!(passed, usize::from(model == Model::Mlx4));
        let first = if model == Model::MthcaTavor { "SYS_EN" } else { "QUERY_FW" };
        assert_matches!(outcomes[0], Err(Error::Command { name, status: 3, .. }) if name == first);
        assert!(
            outcomes
                .iter()
                .all(|outcome| matches!(outcome, Ok(()) | Err(Error::Command { status: 3, .. })))
        );
    }
}

#[test]
fn a_refused_command_of_closing_is_made_up_for_by_a_reset() {
    for &model in HCR_MODELS.iter().chain(MLX5_MODELS).chain(&[Model::Mlx4Roce]) {
        at_each_step(model, REFUSAL, |card| Ok(try_open(card, &Profile::small())?.close()?));
    }
}

#[test]
fn a_hung_command_times_out_and_its_late_answer_touches_nothing() {
    for &model in HCR_MODELS.iter().chain(MLX5_MODELS) {
        for outcome in at_each_step(model, HANG, just_open) {
            assert!(matches!(outcome, Err(Error::Timeout { millis: 60_000, .. })), "{outcome:?}");
        }
        at_each_step(model, HANG, whole_life);
    }
}

#[test]
fn memory_that_runs_out_at_any_step_leaks_nothing() {
    for &model in HCR_MODELS.iter().chain(MLX5_MODELS).chain(&[Model::Mlx4Roce]) {
        for outcome in at_each_step(model, Fault::Allocation, whole_life) {
            assert!(
                matches!(outcome, Err(Error::Dma { .. } | Error::OutOfMemory { .. })),
                "{outcome:?}"
            );
        }
    }
}

#[test]
fn a_card_that_is_pulled_out_at_any_access_leaks_nothing() {
    for &model in HCR_MODELS {
        for outcome in at_each_step(model, Fault::Removal, just_open) {
            let absent = Error::timeout("the card's reset", Duration::from_secs(2));
            assert!(outcome == Err(Error::DeviceGone) || outcome == Err(absent), "{outcome:?}");
        }
    }
}

#[test]
fn a_failed_or_removed_card_gives_one_fatal_event_and_then_errors() {
    for &model in Model::ALL {
        for break_it in [Card::fail, Card::remove] {
            let card = plug(model);
            let device = open(&card);
            let (pd, mut cq) = (device.create_pd().unwrap(), device.create_cq(32).unwrap());
            let qp = pd.create_qp(&cq, &cq, QpConfig::reliable()).unwrap();
            events(&device);
            break_it(&card);
            assert_eq!(cq.wait(PATIENCE).unwrap_err(), Error::DeviceGone);
            assert_eq!(device.next_event(), Ok(Some(Event::DeviceFatal)));
            assert_eq!(device.next_event(), Err(Error::DeviceGone));
            assert_eq!(device.service(), Err(Error::DeviceGone));
            assert_eq!(device.create_pd().unwrap_err(), Error::DeviceGone);
            qp.close(&mut cq).unwrap();
            drop((pd, cq));
            device.close().unwrap();
            assert_clean(&card, model);
        }
    }
}

#[test]
fn a_resize_that_never_ends_times_out_and_the_card_is_stopped_before_a_ring_is_freed() {
    for &model in HCR_MODELS {
        let card = plug(model);
        let mut cq = open(&card).create_cq(8).unwrap();
        card.inject(Fault::CommandHang { opcode: Some(Opcode::MODIFY_CQ.0) }, When::Always);
        assert_eq!(cq.resize(1000), Err(Error::timeout("MODIFY_CQ", Duration::from_secs(60))));
        card.take_commands();
        card.clear_faults();
        // The command runs late, and finds that it can no longer reach memory.
        let late = Vec::from_iter(card.take_commands().iter().map(|it| (it.name, it.status)));
        assert_eq!(late, [(Some("MODIFY_CQ"), Status::INTERNAL_ERROR.0)]);
        assert!(cq.poll().unwrap().is_none());
        drop(cq);
        assert_clean(&card, model);
    }
}

#[test]
fn a_close_that_the_card_refuses_hands_back_a_live_handle() {
    for &model in HCR_MODELS {
        let card = plug(model);
        let cq = open(&card).create_cq(8).unwrap();
        card.inject(REFUSAL, When::Nth(1));
        let failure = cq.close().unwrap_err();
        assert_matches!(failure.error, Error::Command { name: "HW2SW_CQ", status: 3, .. });
        // Linux makes `EINVAL` of a bad parameter.
        assert_eq!((failure.error.errno(), failure.error.kind()), (22, ErrorKind::InvalidInput));
        failure.handle.close().unwrap();
        assert_clean(&card, model);
    }
}

#[test]
fn a_card_that_another_function_or_a_flash_update_holds_is_not_reset() {
    for (register, words) in
        [(OWNERSHIP_REGISTER, "another"), (SEMAPHORE_REGISTER, "flash semaphore")]
    {
        let card = plug(Model::Mlx4);
        assert_eq!(card.host().unwrap().bar(0).unwrap().read32(register), 0);
        let mut board = Board::new(&card, 4096, 1 << 20, 1 << 16);
        board.has_siblings = true;
        let error = Device::open_with(board, &Profile::small()).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
        assert_ne!(card.host().unwrap().bar(0).unwrap().read32(register), 0);
        assert_clean(&card, register);
    }
}

#[test]
fn the_memory_of_a_card_that_cannot_be_stopped_is_never_freed() {
    const BUS_MASTER: u32 = 1 << 2;
    for &model in Model::ALL {
        let card = plug(model);
        let mut board = Board::new(&card, 4096, 1 << 20, 1 << 16);
        board.stuck = BUS_MASTER;
        let memory = board.memory.clone();
        let device = Device::open_with(board, &Profile::small()).unwrap();
        let held = memory.dma.used();
        card.fail();
        assert_eq!(device.close().unwrap_err().error, Error::Unstoppable);
        assert_eq!(memory.dma.used(), held);
    }
}

fn open_with_lie(card: &Card, lie: board::Lie) -> Result<(), Error> {
    let board = Board::new(card, 4096, 2 << 20, 1 << 16);
    *board.lie.lock().unwrap() = Some(lie);
    let memory = board.memory.clone();
    let outcome = Device::open_with(board, &Profile::small()).map(drop);
    assert_eq!((memory.dma.used(), memory.private.used()), (0, 0), "{outcome:?}");
    outcome
}

#[test]
fn no_figure_from_the_firmware_causes_a_panic_or_a_leak() {
    HCR_MODELS.iter().copied().for_each(tell_every_lie);
}

fn tell_every_lie(model: Model) {
    let mut refused = 0;
    let own = match model {
        Model::Mlx4 => Some((Opcode::QUERY_PORT, 0x0c)),
        Model::MthcaTavor => Some((Opcode::QUERY_DDR, 0x10)),
        _ => None,
    };
    for (opcode, bytes) in
        [(Opcode::QUERY_FW, 0x50), (Opcode::QUERY_DEV_CAP, 0xa8)].into_iter().chain(own)
    {
        for (offset, value) in (0..bytes).flat_map(|offset| [(offset, 0), (offset, 0xff)]) {
            let lie = move |asked, answer: &mut [u8; 256]| {
                if asked == opcode {
                    answer[offset] = value;
                }
            };
            refused += usize::from(open_with_lie(&plug(model), Box::new(lie)).is_err());
        }
    }
    assert!(refused > 40, "only {refused} of {model:?}'s lies were noticed");
}
