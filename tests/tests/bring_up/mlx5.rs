//! What only mlx5's bring-up has: firmware that borrows pages as it goes.

use bareverbs::layout::Layout;
use bareverbs::mlx5::layout::{CommandHead, Opcode, PageAction};

use super::failures::{REFUSAL, at_each_step, just_open};
use super::*;

/// How many more pages the firmware has got than it has given back, since the last call.
fn borrowed(card: &Card) -> i64 {
    let moves = card.take_commands().into_iter().filter(|it| it.opcode == Opcode::MANAGE_PAGES.0);
    let pages = moves.map(|command| match PageAction(command.op_modifier.into()) {
        PageAction::GIVE => {
            CommandHead::read_padded(&command.inbox).get(CommandHead::ARGUMENT).into()
        }
        _ => -(command.output as i64),
    });
    pages.sum()
}

#[test]
fn a_refused_command_is_named_and_undoes_those_before_it() {
    for &model in MLX5_MODELS {
        let outcomes = at_each_step(model, REFUSAL, just_open);
        assert_matches!(outcomes[0], Err(Error::Command { name: "ENABLE_HCA", status: 3, .. }));
        for outcome in outcomes {
            assert_matches!(outcome, Err(Error::Command { status: 3, .. }));
        }
    }
}

#[test]
fn a_card_that_is_pulled_out_or_cannot_reach_memory_at_any_step_leaks_nothing() {
    for &model in MLX5_MODELS {
        for fault in [Fault::Removal, Fault::Dma] {
            at_each_step(model, fault, |card| try_open(card, &Profile::small()).map(drop));
        }
    }
}

#[test]
fn the_firmware_gets_pages_as_objects_come_and_gives_them_back_as_they_go() {
    for &model in MLX5_MODELS {
        let card = plug(CardSpec::new(model).command_log(1 << 16));
        let device = try_open(&card, &Profile::new()).unwrap();
        let (pd, cq) = (device.create_pd().unwrap(), device.create_raw_cq(1).unwrap());
        let (at_first, config) =
            (borrowed(&card), QpConfig::reliable().send_depth(1).recv_depth(0));
        let qps: Vec<_> = (0..2000).map(|_| pd.create_qp(&cq, &cq, config).unwrap()).collect();
        let more = borrowed(&card);
        assert!(more >= 200, "{more} pages");

        drop(qps);
        card.fabric().advance_to(card.fabric().now() + Duration::from_millis(1));
        device.service().unwrap();
        let kept = more + borrowed(&card);
        assert!(kept < 32, "{kept} of {more} pages");

        drop((pd, cq, device));
        assert_eq!(at_first + kept + borrowed(&card), 0);
        assert_clean(&card, model);
    }
}

#[test]
fn a_card_opens_in_regions_of_just_the_sizes_that_the_query_gives() {
    for &model in MLX5_MODELS {
        for page_size in PAGE_SIZES {
            for profile in [Profile::small(), Profile::new()] {
                let card = plug(CardSpec::new(model).firmware_pages(1100));
                let needs = memory::needs(&card, page_size, &profile);
                println!("{model} {page_size} {needs:?}");
                let dma_bytes = needs.firmware_bytes + needs.dma_bytes;
                let board = Board::new(&card, page_size, dma_bytes, needs.private_bytes);
                let device = Device::open_with(board, &profile).unwrap();
                device.wait_until_active(1, PATIENCE).unwrap();
                drop(device);
                assert_clean(&card, (model, page_size));
            }
        }
    }
}

#[test]
fn closing_gives_everything_back_with_no_reset_and_the_card_opens_again() {
    for &model in MLX5_MODELS {
        let card = plug(model);
        for _ in 0..3 {
            let device = open(&card);
            loop_back(&device, 1, 1).unwrap();
            let before = card.fabric().now();
            drop(device);
            assert_eq!(names(&card).last(), Some(&"DISABLE_HCA"));
            assert!(card.fabric().now() - before < Duration::from_millis(100), "it needed a reset");
            assert_clean(&card, model);
        }
    }
}
