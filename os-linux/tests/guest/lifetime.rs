//! Opening, failing, closing and being unplugged leave nothing behind.

use std::env;
use std::time::Duration;

use bareverbs::hal::DmaError;
use bareverbs::raw::{Request, Srq};
use bareverbs::{Device, Error, Event, Features, QpConfig, WindowKind};

use crate::process::{Holdings, PAGE, anonymous, as_nobody, set_limit, shell};
use crate::{Loopback, PATIENCE, is_vfio, name, open};

/// What is held once everything that happens only once has happened.
fn settled() -> Holdings {
    kernel_objects();
    use_everything(&open()).unwrap();
    Holdings::now()
}

/// Makes one object of each kind that the device has, and moves data.
fn use_everything(device: &Device) -> Result<(), Error> {
    let mut link = Loopback::new(device)?;
    let has = |feature| device.info().features.contains(feature);
    let pd = &link.pd;
    let datagrams = pd.create_qp(&link.cq, &link.cq, QpConfig::datagram(1))?;
    let _address = pd.create_address(&datagrams.path_to(&datagrams.endpoint()?)?)?;
    let _srq: Srq = pd.create_raw_srq(4)?;
    let _window =
        has(Features::WINDOWS_TYPE_1).then(|| pd.create_window(WindowKind::Type1)).transpose()?;
    let domain = has(Features::XRC).then(|| device.create_xrc_domain()).transpose()?;
    let _receiver = domain.map(|domain| domain.create_receiver(QpConfig::xrc())).transpose()?;
    let region =
        pd.allocate(PAGE, bareverbs::Access::REMOTE_READ | bareverbs::Access::REMOTE_WRITE)?;
    link.cq.resize(200)?;
    link.check(&region, 0, 64, 1);
    Ok(())
}

#[test]
#[ignore = "needs a guest"]
fn one_object_of_each_kind_works() {
    use_everything(&open()).unwrap();
}

/// The kernel's count of contexts, and of each kind of object, on every device.
fn kernel_objects() -> String {
    shell("rdma resource show")
}

#[test]
#[ignore = "needs a guest"]
fn opening_and_closing_leaks_nothing() {
    let cycles: u32 = env::var("CYCLES").unwrap().parse().unwrap();
    let before = (kernel_objects(), settled());
    for cycle in 0..cycles {
        let device = bareverbs_linux::open(&name()).unwrap();
        if cycle % 20 == 0 {
            device.wait_until_active(1, PATIENCE).unwrap();
            // A context that closes would take what it had leaked with it.
            let inside = kernel_objects();
            use_everything(&device).unwrap();
            assert_eq!(kernel_objects(), inside);
        }
        device.close().unwrap();
    }
    assert_eq!((kernel_objects(), Holdings::now()), before);
}

/// Raises a limit step by step, so that each step of the work is the one to fail in its turn.
fn fail_at_each_step(
    mut attempt: impl FnMut(u64) -> Result<(), bareverbs_linux::Error>,
) -> Vec<String> {
    let before = (kernel_objects(), settled());
    let failures: Vec<_> =
        (0..200).map_while(|step| attempt(step).err()).map(|error| error.to_string()).collect();
    println!("{failures:#?}");
    assert!((2..200).contains(&failures.len()));
    assert_eq!((kernel_objects(), Holdings::now()), before);
    failures
}

#[test]
#[ignore = "needs a guest"]
fn running_out_of_descriptors_is_named_and_leaks_nothing() {
    let failures = fail_at_each_step(|step| {
        set_limit(libc::RLIMIT_NOFILE, 3 + step);
        let result = bareverbs_linux::open(&name())
            .and_then(|device| Ok(use_everything(&crate::active(device))?));
        set_limit(libc::RLIMIT_NOFILE, 1024);
        result
    });
    assert!(failures.iter().all(|failure| failure.to_lowercase().contains("too many")));
}

#[test]
#[ignore = "needs a guest"]
fn running_out_of_locked_memory_is_named_and_leaks_nothing() {
    let failures = fail_at_each_step(|step| {
        let device = open();
        set_limit(libc::RLIMIT_MEMLOCK, step * PAGE as u64);
        let result = as_nobody(|| use_everything(&device));
        set_limit(libc::RLIMIT_MEMLOCK, libc::RLIM_INFINITY);
        Ok(result?)
    });
    assert!(failures.iter().all(|failure| failure.contains("ulimit -l")));
}

#[test]
#[ignore = "needs a guest"]
fn the_locked_memory_limit_is_given_with_the_size_that_was_asked_for() {
    const LIMIT: u64 = 256 << 20;
    let mut link = Loopback::new(&open()).unwrap();
    let memory = anonymous(LIMIT as usize + PAGE, 0);
    set_limit(libc::RLIMIT_MEMLOCK, LIMIT);
    as_nobody(|| {
        let refusal = link.register(memory).unwrap_err();
        assert_eq!(refusal, Error::dma(memory.len(), DmaError::LockLimit(LIMIT)));
        println!("{refusal}");
        let region = link.register(crate::part(memory, 0, PAGE)).unwrap();
        link.check(&region, 0, PAGE, 1);
    });
}

#[test]
#[ignore = "needs a guest"]
fn a_node_that_may_not_be_opened_is_named() {
    shell("chmod 600 /dev/infiniband/uverbs*");
    let refusal = as_nobody(|| bareverbs_linux::open(&name())).unwrap_err();
    let listed = as_nobody(bareverbs_linux::devices).unwrap();
    shell("chmod 666 /dev/infiniband/uverbs*");
    let node = if is_vfio() { "/dev/vfio/" } else { "/dev/infiniband/uverbs" };
    assert!(refusal.to_string().contains(&format!("no permission to open {node}")), "{refusal}");
    assert!(listed.iter().any(|card| card.name() == name() && card.problem() == Some(&refusal)));
}

#[test]
#[ignore = "needs a guest"]
fn a_card_that_is_unplugged_gives_errors_and_a_clean_teardown() {
    let memory = anonymous(PAGE, 0);
    let before = settled();
    let device = open();
    let mut link = Loopback::new(&device).unwrap();
    let region = link.register(memory).unwrap();
    link.check(&region, 0, PAGE, 1);
    shell("unplug 2");

    let events: Vec<_> = (0..100).map_while(|_| device.wait_for_event(PATIENCE).ok()).collect();
    assert!(events.contains(&Event::DeviceFatal), "{events:?}");
    // Doorbells now land in a dummy page.
    unsafe { link.ends[0].post_send(Request::write(b"late", region.remote()).signaled(true)) }
        .unwrap();
    assert_eq!(link.cq.wait(Duration::from_secs(5)).unwrap_err(), Error::DeviceGone);
    let failures = [
        device.next_event().err(),
        device.create_pd().err(),
        device.create_cq(1).err(),
        device.port(1).err(),
        device.service().err(),
        link.register(region.memory()).err(),
        link.ends[0].query().err(),
    ];
    assert_eq!(failures, [Some(Error::DeviceGone); 7]);

    let Loopback { ends, mut cq, scratch, pd } = link;
    ends.into_iter().for_each(|end| end.close(&mut cq).unwrap());
    [region, scratch].into_iter().for_each(|region| region.close().unwrap());
    cq.close().unwrap();
    pd.close().unwrap();
    device.close().unwrap();
    assert_eq!(Holdings::now(), before);
    assert!(matches!(bareverbs_linux::open(&name()), Err(bareverbs_linux::Error::NoDevice { .. })));
}
