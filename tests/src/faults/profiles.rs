//! Opening cards that have less than the default profile asks for.

use std::sync::{Arc, Mutex};

use bareverbs::bnxt_re::layout::BackingStoreNeeds;
use bareverbs::layout::Layout;
use bareverbs::mlx4::layout::QueryDevice as Mlx4;
use bareverbs::mlx5::layout::{Capabilities, HEAD_BYTES};
use bareverbs::mthca::layout::QueryDevice as Mthca;

use crate::harness::prelude::*;

/// Opens a new card, whose firmware's answer to the command `name` is changed by `edit`.
pub(super) fn open_edited<L: Layout + 'static>(
    lab: &Lab,
    card: bareverbs_model::CardSpec,
    profile: Profile,
    name: &'static str,
    edit: fn(&mut L),
) -> Outcome<Result<Device>> {
    let (card, watch) = (lab.fabric.add(card)?, Watch::default());
    let (host, edits) = (Spy::new(card.host_with(lab.row.host)?, &watch), Arc::new(Mutex::new(0)));
    let head =
        if Habits::of_family(card.model().family()).has_one_command_queue { HEAD_BYTES } else { 0 };
    let (seen, count) = (watch.clone(), edits.clone());
    let hook = move |_| {
        // The command ends now, before the driver looks for its answer.
        card.fabric().advance_to(card.fabric().now() + Duration::from_micros(1));
        for command in card.take_commands().into_iter().filter(|it| it.name == Some(name)) {
            // A reply's head lies apart from the rest, in its slot.
            let outbox = &command.outbox[head..];
            let mut answer = L::ZERO;
            let len = L::SIZE.min(outbox.len());
            answer.as_mut()[..len].copy_from_slice(&outbox[..len]);
            edit(&mut answer);
            for block in &seen.seen().blocks {
                // SAFETY: the block is live.
                let bytes = unsafe { peek(block) };
                if let Some(at) = bytes.windows(len).position(|it| it == &outbox[..len]) {
                    // SAFETY: the old answer lay there.
                    unsafe { poke(block.start + at, &answer.as_ref()[..len]) };
                    *count.lock().unwrap() += 1;
                }
            }
        }
    };
    let device = watch.meddle(hook, || Device::open_with(host, &profile));
    assert_ne!(*edits.lock().unwrap(), 0, "the answer to {name} was not found");
    Ok(device)
}

/// A card with room for 960 shared receive queues. For mthca, these are the figures that a real
/// mem-free InfiniHost III gives: 1,024 SRQs of which 64 are reserved, and 1,024 reserved QPs.
fn with_few_srqs(lab: &Lab, profile: Profile) -> Outcome<Result<Device>> {
    match lab.a.info().family {
        Family::Mlx4 => {
            open_edited(lab, lab.row.card, profile, "QUERY_DEV_CAP", |caps: &mut Mlx4| {
                caps.set(Mlx4::LOG_MAX_SRQS, 10);
            })
        }
        Family::Mlx5 => {
            open_edited(lab, lab.row.card, profile, "QUERY_HCA_CAP", |caps: &mut Capabilities| {
                caps.set(Capabilities::LOG_MAX_SRQS, 10);
            })
        }
        Family::Mthca => {
            open_edited(lab, lab.row.card, profile, "QUERY_DEV_CAP", |caps: &mut Mthca| {
                caps.set(Mthca::LOG_MAX_SRQS, 10);
                caps.set(Mthca::LOG_RESERVED_SRQS, 6);
                caps.set(Mthca::LOG_RESERVED_QPS, 10);
            })
        }
        Family::BnxtRe => open_edited(
            lab,
            lab.row.card,
            profile,
            "FUNC_BACKING_STORE_QCAPS",
            |needs: &mut BackingStoreNeeds| {
                let kept = needs.get(BackingStoreNeeds::SRQ_FOR_ETHERNET);
                needs.set(BackingStoreNeeds::SRQ_MAX, 960 + u32::from(kept));
            },
        ),
        other => panic!("this test must learn where {other}'s firmware reports its SRQs"),
    }
}

#[apply(case)]
fn the_default_profile_shrinks_to_a_card_with_fewer_shared_queues(lab: &Lab) -> Outcome {
    let device = with_few_srqs(lab, Profile::new())??;
    let mut expected = lab.a.info().limits;
    expected.srqs = 960;
    assert_eq!(device.info().limits, expected);
    let pd = device.create_pd()?;
    let _all: Vec<Srq> = (0..960).map(|_| pd.create_srq(1)).collect::<Result<_>>()?;
    assert_matches!(pd.create_srq::<Reliable>(1), Err(Error::Exhausted { limit: 960, .. }));
    Ok(())
}

#[apply(case)]
fn a_figure_that_the_user_set_is_refused_by_name(lab: &Lab) -> Outcome {
    let refusal = with_few_srqs(lab, Profile::new().srqs(1024))?.unwrap_err();
    assert_matches!(refusal, Error::ProfileTooLarge { what: "srqs", asked: 1024, limit: 960, .. });
    Ok(())
}
