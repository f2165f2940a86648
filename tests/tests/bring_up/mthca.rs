//! What only InfiniHost cards have: their relatives, their keys and their limits.

use bareverbs::QpAttributes;
use bareverbs::layout::Layout;
use bareverbs::mthca::layout::{InitHca, Mpt, Opcode, QueryFirmware};

use super::*;

const VARIANTS: [Model; 2] = [Model::MthcaTavor, Model::MthcaArbel];

#[test]
fn each_variant_exchanges_data_with_the_other_and_with_an_mlx4_card() {
    let fabric = Fabric::new();
    let cards: Vec<_> = HCR_MODELS.iter().map(|&model| fabric.add(model).unwrap()).collect();
    let devices: Vec<_> = cards.iter().map(|card| card.open().unwrap()).collect();
    for (from, to) in [(0, 1), (1, 0), (0, 2), (2, 0), (1, 2), (2, 1)] {
        let [(near_pd, mut near_cq, mut near), (far_pd, mut far_cq, mut far)] =
            [from, to].map(|end: usize| {
                let (pd, cq) =
                    (devices[end].create_pd().unwrap(), devices[end].create_cq(64).unwrap());
                let qp = pd.create_qp(&cq, &cq, QpConfig::reliable()).unwrap();
                (pd, cq, qp)
            });
        near.connect(&far.endpoint().unwrap()).unwrap();
        far.connect(&near.endpoint().unwrap()).unwrap();
        let message: Vec<u8> = (0..SIZE).map(|at| ((at + from + 7 * to) % 251) as u8).collect();
        let mut pool = near_pd.create_pool(2, SIZE).unwrap();
        let target = far_pd.expose(SIZE, Access::REMOTE).unwrap();
        far.post_recv(0, far_pd.create_pool(1, SIZE).unwrap().take().unwrap()).unwrap();

        near.post_send(Request::write(pool.take_with(&message).unwrap(), target.remote())).unwrap();
        near.post_send(Request::send(pool.take_with(&message).unwrap())).unwrap();
        (0..2).for_each(|_| near_cq.wait(PATIENCE).unwrap().check().unwrap());
        let mut written = vec![0; SIZE];
        target.read(0, &mut written).unwrap();
        let arrived = far_cq.wait(PATIENCE).unwrap().into_buf().unwrap();
        assert!(written == message && arrived[..] == message[..], "from {from} to {to}");
    }
    drop(devices);
    cards.iter().for_each(|card| assert_clean(card, card.guid()));
}

#[test]
fn only_a_sinai_repeats_bit_3_of_each_key_in_bit_23() {
    for (identity, sinai) in [(0x6282_1867, false), (0x6274_15b3, true), (0x5e8c_1867, true)] {
        let card = plug(Model::MthcaArbel);
        let mut board = Board::new(&card, 4096, 2 << 20, 1 << 16);
        board.identity = Some(identity);
        // The card is an Arbel, which refuses the flag and takes any key.
        let (tell, flags) = std::sync::mpsc::channel();
        *board.censor.lock().unwrap() = Some(Box::new(move |opcode, input| {
            if opcode == Opcode::INIT_HCA {
                let mut init = InitHca::ZERO;
                init.0[..input.len()].copy_from_slice(input);
                tell.send(init.get(InitHca::SINAI_KEYS)).unwrap();
                input.copy_from_slice(&init.with(InitHca::SINAI_KEYS, false).0[..256]);
            }
        }));
        let device = Device::open_with(board, &Profile::small()).unwrap();
        let pd = device.create_pd().unwrap();
        let regions: Vec<_> = (0..16).map(|_| pd.expose(1, Access::REMOTE).unwrap()).collect();

        assert_eq!(flags.try_iter().collect::<Vec<_>>(), [sinai]);
        let grants = card.take_commands().into_iter().filter(|it| it.opcode == Opcode::SW2HW_MPT.0);
        let keys: Vec<u32> =
            grants.map(|it| Mpt::read_from(&it.inbox).unwrap().get(Mpt::KEY)).collect();
        assert!(keys.iter().all(|key| (key >> 23 == 1) == (sinai && key & 8 != 0)), "{keys:x?}");
        assert!(
            regions.iter().all(|region| keys.contains(&region.remote().rkey.0.rotate_right(8)))
        );
        loop_back(&device, 1, 2).unwrap();
        assert_eq!(card.take_violations(), []);
    }
}

#[test]
fn a_tavor_whose_memory_is_too_small_for_the_profile_says_so() {
    let card = plug(Model::MthcaTavor);
    let error = try_open(&card, &Profile::small().pages(1 << 30)).unwrap_err();
    assert!(error.to_string().contains("context memory"), "{error}");

    let board = Board::new(&card, 4096, 1 << 20, 1 << 16);
    *board.lie.lock().unwrap() = Some(Box::new(|opcode, answer| {
        if opcode == Opcode::QUERY_FW {
            *answer = QueryFirmware(*answer).with(QueryFirmware::TAVOR_START, u64::MAX).0;
        }
    }));
    assert!(matches!(Device::open(board), Err(Error::BadCard { .. })));
    assert_clean(&card, "");
}

#[test]
fn a_path_mtu_past_2048_is_refused_with_the_limit() {
    for model in VARIANTS {
        let device = plug(model).open().unwrap();
        let (pd, cq) = (device.create_pd().unwrap(), device.create_cq(32).unwrap());
        let qp = pd.create_qp(&cq, &cq, QpConfig::reliable()).unwrap();
        let large = QpAttributes::new().mtu(bareverbs::Mtu::B4096);
        let error = qp.connect_with(&qp.endpoint().unwrap(), &large).unwrap_err();
        assert!(error.to_string().contains("2048"), "{error}");
    }
}

#[test]
fn a_card_that_will_not_give_a_rings_key_back_is_stopped_before_the_ring_is_freed() {
    for model in VARIANTS {
        let card = plug(model);
        let device = open(&card);
        let refusal = Fault::CommandStatus { opcode: Some(Opcode::HW2SW_MPT.0), status: 1 };
        for (when, health) in [(When::Nth(1), Ok(())), (When::Always, Err(Error::DeviceGone))] {
            let cq = device.create_cq(8).unwrap();
            card.inject(refusal, when);
            drop(cq);
            assert_eq!(device.service(), health);
        }
        drop(device);
        assert_clean(&card, model);
    }
}
