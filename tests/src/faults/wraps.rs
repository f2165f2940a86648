//! The counters of completion and event queues, started just short of where they wrap.

use crate::harness::prelude::*;

#[apply(case)]
fn polling_cleaning_arming_and_resizing_work_across_each_wrap<L: Kit>(lab: &Lab) -> Outcome {
    for (wrap, short) in
        [1 << 24, 1 << 31, 0u32].into_iter().flat_map(|wrap| [(wrap, 2), (wrap, 5), (wrap, 8)])
    {
        lab.again(Profile::small().first_index(wrap.wrapping_sub(short)), |lab| {
            let (mut a, mut b) = lab.pair::<L>()?;
            for round in 0..4 {
                let (mut near, mut far) =
                    (a.another(QpConfig::reliable())?, b.another(QpConfig::reliable())?);
                join(&near, &far)?;
                L::receive(&mut far, b.inboxes(9..10))?;
                b.recv(0..2)?;
                b.cq.arm(Notify::Any)?;
                a.send(0..1)?;
                b.cq.wait_for_event(PATIENCE)?;
                a.ok(0)?;
                L::post(&mut near, a.message(9))?;
                a.ok(9)?;
                a.send(1..2)?;
                a.ok(1)?;
                far.close(&mut b.cq)?;
                if round % 2 == 1 {
                    b.cq.resize(100 * round)?;
                }
                b.gets(0..2)?;
            }
            b.quiet()
        })?;
    }
    Ok(())
}
