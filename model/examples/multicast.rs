//! A price feed: each tick is sent once, and the switch copies it to every subscriber.

use std::error::Error;
use std::net::Ipv6Addr;
use std::time::Duration;

use bareverbs::{Cq, Datagram, Device, Gid, Lid, Path, QpConfig, QueuePair, Request, Route};
use bareverbs_model::{Fabric, Model};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

// On a real subnet its manager gives a group these, and sets the switches up for each member.
const GROUP: Gid = Gid(Ipv6Addr::new(0xff12, 0, 0, 0, 0, 0, 0, 0xfeed).octets());
const GROUP_LID: Lid = Lid(0xc001);
const QKEY: u32 = 0xfeed;

const TICK_BYTES: usize = 32;
const PATIENCE: Duration = Duration::from_secs(1);

struct Subscriber {
    qp: QueuePair<Datagram>,
    cq: Cq,
}

impl Subscriber {
    fn join(device: &Device) -> Result<Self> {
        let (pd, cq) = (device.create_pd()?, device.create_cq(32)?);
        let mut qp = pd.create_qp(&cq, &cq, QpConfig::datagram(QKEY))?;
        // A datagram that finds no receive is dropped, so post them first.
        let mut pool = pd.create_pool(4, TICK_BYTES)?;
        while let Ok(buf) = pool.take() {
            qp.post_recv(0, buf)?;
        }
        qp.activate()?;
        qp.attach(GROUP, GROUP_LID)?;
        Ok(Self { qp, cq })
    }

    /// The next tick's number, by which a gap would show, and its text.
    fn next(&mut self) -> Result<(Option<u32>, String)> {
        let done = self.cq.wait(PATIENCE)?.success()?;
        let tick = (done.immediate(), String::from_utf8(done.data().into())?);
        self.qp.post_recv(0, done.into_buf().ok_or("a receive has a buffer")?)?;
        Ok(tick)
    }
}

fn main() -> Result<()> {
    let fabric = Fabric::new();
    let open = || fabric.add(Model::Mlx4)?.open();
    let mut subscribers = (0..3).map(|_| Subscriber::join(&open()?)).collect::<Result<Vec<_>>>()?;

    let publisher = open()?;
    let (pd, mut cq) = (publisher.create_pd()?, publisher.create_cq(32)?);
    let mut qp = pd.create_qp(&cq, &cq, QpConfig::datagram(QKEY))?;
    qp.activate()?;
    let group = pd.create_address(&Path::new(1, GROUP_LID).route(Route::new(GROUP, 0)))?;
    let mut pool = pd.create_pool(1, TICK_BYTES)?;
    let mut publish = |number, text: &str| -> Result<()> {
        let buf = pool.take_with(text.as_bytes())?;
        qp.post_send(Request::datagram_with_immediate(buf, group.to_group(QKEY), number))?;
        Ok(cq.wait(PATIENCE)?.check()?)
    };

    for number in 0..10 {
        let text = format!("ACME {}", 100 + number);
        publish(number, &text)?;
        for subscriber in &mut subscribers {
            assert_eq!(subscriber.next()?, (Some(number), text.clone()));
        }
        println!("{text} reached {} subscribers", subscribers.len());
    }

    subscribers[0].qp.detach(GROUP, GROUP_LID)?;
    publish(10, "closed")?;
    assert_eq!(subscribers[1].next()?.1, "closed");
    assert!(subscribers[0].cq.poll()?.is_none(), "one that has left hears no more");
    Ok(())
}

#[test]
fn every_subscriber_gets_every_tick() -> Result<()> {
    main()
}
