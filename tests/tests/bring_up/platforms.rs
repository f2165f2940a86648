//! Memory that is oddly placed, very large, or used again once the device has gone.

use super::*;

/// The cards refuse a doorbell record or a ring that is not aligned.
#[test]
fn memory_that_starts_four_bytes_past_a_multiple_of_eight_gives_aligned_records() {
    for &model in Model::ALL {
        let card = plug(model);
        let board = Board::skewed(&card, 4096, [4 << 20, 1 << 17], 4);
        loop_back(&Device::open_with(board, &Profile::small()).unwrap(), 1, 3).unwrap();
        assert_clean(&card, model);
    }
}

/// Only the pages that are written take up memory.
#[cfg(target_pointer_width = "64")]
#[test]
fn a_region_may_pass_four_gibibytes_and_an_entry_may_not() -> Result<(), Error> {
    const WRAP: usize = 1 << 32;
    let mut memory = vec![0u8; WRAP + 100];
    for (&model, mark) in Model::ALL.iter().zip(1..) {
        let card = plug(model);
        let host = card.host_with(HostOptions::new().page_size(64 << 10)).unwrap();
        let device = Device::open_with(host, &Profile::small().pages(1 << 18))?;
        device.wait_until_active(1, PATIENCE)?;
        let (pd, mut cq) = (device.create_pd()?, device.create_raw_cq(8)?);
        let mut qp = pd.create_qp(&cq, &cq, QpConfig::reliable())?;
        qp.connect(&qp.endpoint()?)?;
        memory[WRAP + 50..][..8].fill(mark);
        // SAFETY: the vector outlives the region, and is left alone until that has been closed.
        let region = unsafe { pd.register(memory.as_mut_slice().into(), Access::REMOTE_WRITE) }?;
        assert!(matches!(region.sge(0, WRAP), Err(Error::TooLarge { .. })));
        let places = [(1 << 31) - 4, WRAP - 4, WRAP + 92];
        for place in places {
            let to = region.remote().offset(place as u64);
            // SAFETY: as above.
            unsafe { qp.post_send(Request::write(region.sge(WRAP + 50, 8)?, to)) }?;
            cq.wait(PATIENCE)?.check()?;
        }
        region.close()?;
        assert!(places.iter().all(|&place| memory[place..][..8] == [mark; 8]), "{model:?}");
        assert!(memory[..100] == [0; 100] && card.take_violations().is_empty(), "{model:?}");
    }
    Ok(())
}

/// The host takes freed memory out of the card's reach, so any access to it is a violation.
#[test]
fn a_closed_card_touches_no_memory_whatever_arrives() -> Result<(), Error> {
    for &model in Model::ALL {
        let fabric = Fabric::new();
        let cards = [(); 2].map(|()| fabric.add(model).unwrap());
        let [near, far] = cards.each_ref().map(|card| {
            let device = open(card);
            device.wait_until_active(1, PATIENCE).unwrap();
            let (pd, cq) = (device.create_pd().unwrap(), device.create_cq(32).unwrap());
            (pd.create_qp(&cq, &cq, QpConfig::reliable()).unwrap(), pd, cq)
        });
        let ((mut qp, pd, mut cq), target) = (near, far.1.expose(8, Access::REMOTE_WRITE)?);
        qp.connect(&far.0.endpoint()?)?;
        far.0.connect(&qp.endpoint()?)?;
        fabric.hold(true);
        qp.post_send(Request::write(pd.create_pool(1, 8)?.take()?, target.remote()))?;
        drop((far, target));
        assert_clean(&cards[1], model);

        fabric.hold(false);
        assert_eq!(cq.wait(PATIENCE)?.status(), bareverbs::Status::RetryExceeded);
        [false, true].into_iter().for_each(|plugged| cards[1].set_cable(1, plugged).unwrap());
        fabric.advance_to(fabric.now() + PATIENCE);
        assert_clean(&cards[1], model);
    }
    Ok(())
}
