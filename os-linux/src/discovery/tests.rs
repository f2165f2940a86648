//! Discovery over a made-up sysfs.

use std::fs;
use std::os::unix::fs::symlink;

use super::*;

struct Machine(tempfile::TempDir);

impl Machine {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn place(&self, path: &str) -> PathBuf {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn file(&self, path: &str, text: &str) -> &Self {
        fs::write(self.place(path), format!("{text}\n")).unwrap();
        self
    }

    fn link(&self, path: &str, name: &str) -> &Self {
        symlink(format!("../../{name}"), self.place(path)).unwrap();
        self
    }

    fn function(&self, slot: u8, (vendor, device): (u16, u16), driver: Option<&str>) -> &Self {
        let folder = format!("sys/bus/pci/devices/0000:00:{slot:02x}.0");
        self.file(&format!("{folder}/vendor"), &format!("{vendor:#06x}"))
            .file(&format!("{folder}/device"), &format!("{device:#06x}"))
            .file(&format!("{folder}/class"), "0x028000");
        driver.map_or(self, |driver| self.link(&format!("{folder}/driver"), driver))
    }

    fn device(&self, name: &str, slot: u8, abi: &str) -> &Self {
        let node = format!("sys/class/infiniband_verbs/uverbs{slot}");
        self.file(
            &format!("sys/class/infiniband/{name}/node_guid"),
            &format!("0002:c903:0000:{slot:04x}"),
        )
        .link(&format!("sys/class/infiniband/{name}/device"), &format!("0000:00:{slot:02x}.0"))
        .file("sys/class/infiniband_verbs/abi_version", "6")
        .file(&format!("{node}/ibdev"), name)
        .file(&format!("{node}/abi_version"), abi)
        .file(&format!("{node}/dev"), &format!("231:{slot}"))
        .file(&format!("dev/infiniband/uverbs{slot}"), "")
    }

    fn remove(&self, path: &str) -> &Self {
        fs::remove_file(self.place(path)).unwrap();
        self
    }

    fn cards(&self) -> Vec<Card> {
        Scan::new(self.0.path()).cards().unwrap()
    }

    fn find(&self, name: &str) -> Result<Card, Error> {
        find(self.0.path(), Some(&name.parse()?))
    }

    #[track_caller]
    fn advises(&self, name: &str, advice: &str) {
        let message = self.find(name).and_then(|card| card.way).unwrap_err().to_string();
        assert!(message.contains(advice), "{message}");
    }
}

const CONNECTX_3: (u16, u16) = (0x15b3, 0x1003);

#[cfg(all(feature = "libc", feature = "mlx4"))]
#[test]
fn a_card_that_the_kernel_drives_has_no_platform_to_trace() {
    let machine = Machine::new();
    machine.function(3, CONNECTX_3, Some("mlx4_core")).device("mlx4_0", 3, "4");
    let refusal = crate::Options::new().root(machine.0.path()).platform("mlx4_0").err();
    assert_eq!(refusal, Some(Error::KernelDriven { card: "mlx4_0".into() }));
}

#[test]
fn a_machine_without_rdma_has_no_cards_and_is_told_about_soft_roce() {
    let machine = Machine::new();
    machine.function(1, (0x8086, 0x100e), Some("e1000"));
    assert!(machine.cards().is_empty());
    machine.advises("mlx4_0", "rdma link add rxe0");
}

#[test]
fn a_family_is_known_by_driver_or_id_and_never_by_name() {
    let machine = Machine::new();
    machine.function(1, CONNECTX_3, Some("renamed_core")).device("ibp0s1", 1, "4");
    machine.function(2, (0x15b3, 0x7777), Some("mlx4_core")).device("ibp0s2", 2, "3");
    machine.function(3, (0x8086, 0x1593), Some("ice")).device("mlx4_0", 3, "1");
    machine.function(4, CONNECTX_3, Some("mlx4_core")).device("mlx4_1", 4, "2");
    machine.file("sys/class/infiniband/mlx4_1/parent", "eth0");
    let found: Vec<_> =
        machine.cards().iter().map(|card| (card.family(), card.problem().is_none())).collect();
    let (mlx4, rxe) = (Some(Family::Mlx4), Some(Family::Rxe));
    assert_eq!(found[..4], [(mlx4, true), (mlx4, true), (None, false), (rxe, true)]);
    machine.advises("mlx4_0", "no driver for its family");
}

#[cfg(feature = "mlx5")]
#[test]
fn a_subfunction_is_of_its_pci_functions_family() {
    let machine = Machine::new();
    machine.function(1, (0x15b3, 0x101d), Some("mlx5_core")).device("mlx5_2", 1, "1");
    let parent = machine.place("sys/bus/pci/devices/0000:00:01.0/mlx5_core.sf.2/sfnum");
    machine.remove("sys/class/infiniband/mlx5_2/device");
    symlink(parent.parent().unwrap(), machine.place("sys/class/infiniband/mlx5_2/device")).unwrap();
    let card = machine.find("mlx5_2").unwrap();
    assert_eq!((card.family(), card.pci_id()), (Some(Family::Mlx5), None));
    assert!(card.problem().is_none());
}

#[test]
fn a_card_is_found_by_name_in_any_case_or_by_guid() {
    let machine = Machine::new();
    machine.function(2, CONNECTX_3, Some("mlx4_core")).device("mlx4_2", 2, "4");
    machine.function(10, CONNECTX_3, Some("mlx4_core")).device("mlx4_10", 10, "4");
    for name in ["mlx4_10", "MLX4_10", "0x0002c9030000000a"] {
        let card = machine.find(name).unwrap();
        assert_eq!((card.name(), card.pci_id()), ("mlx4_10", Some(CONNECTX_3)));
        assert!(matches!(card.way, Ok(Way::Uverbs(UverbsNode { number: (231, 10), abi: 4, .. }))));
    }
    machine.advises("mlx4_3", "this machine has mlx4_2, mlx4_10");
}

#[test]
fn each_missing_piece_of_uverbs_is_named() {
    let machine = Machine::new();
    machine.function(1, CONNECTX_3, Some("mlx4_core"));
    machine.advises("mlx4_0", "modprobe mlx4_ib");
    machine
        .device("mlx4_0", 1, "5")
        .advises("mlx4_0", "version 5 of the mlx4_ib ABI, but only 3 to 4");
    machine.file("sys/class/infiniband_verbs/uverbs1/abi_version", "4");
    machine.remove("dev/infiniband/uverbs1").advises("mlx4_0", "character device 231:1");
    let version = "sys/class/infiniband_verbs/abi_version";
    machine.file(version, "7").advises("mlx4_0", "version 7 of the uverbs ABI");
    machine.remove(version).advises("mlx4_0", "modprobe ib_uverbs");
}

#[test]
fn a_node_is_found_by_its_number_under_any_name() {
    for name in ["dev/char/1:3", "dev/infiniband/uverbs0"] {
        let machine = Machine::new();
        machine.function(1, CONNECTX_3, Some("mlx4_core")).device("mlx4_0", 1, "4");
        // Making a node needs privilege, so `/dev/null`, which is 1:3, stands for the card's.
        machine.file("sys/class/infiniband_verbs/uverbs1/dev", "1:3");
        machine.remove("dev/infiniband/uverbs1");
        symlink("/dev/null", machine.place(name)).unwrap();
        let found = || match machine.find("mlx4_0").unwrap().way {
            Ok(Way::Uverbs(node)) => node.path,
            other => panic!("{name}: {other:?}"),
        };
        assert_eq!(found(), machine.place(name));
        // Another card's node now has the usual name.
        symlink("/dev/zero", machine.place("dev/infiniband/uverbs1")).unwrap();
        assert_eq!(found(), machine.place(name));
        machine.remove(name).advises("mlx4_0", "character device 1:3");
    }
}

#[test]
fn each_missing_piece_of_vfio_is_named() {
    let (machine, name) = (Machine::new(), "vfio:00:03.0");
    let folder = "sys/bus/pci/devices/0000:00:03.0";
    machine.advises(name, "no RDMA device \"vfio:0000:00:03.0\"");
    machine.function(3, CONNECTX_3, Some("mlx4_core")).advises(name, "intel_iommu=on");
    machine.link(&format!("{folder}/iommu_group"), "7").advises(name, "bound to mlx4_core, not");
    machine.remove(&format!("{folder}/driver")).advises(name, "set-override 0000:00:03.0 vfio-pci");
    machine.link(&format!("{folder}/driver"), "vfio-pci").file("dev/vfio/7", "");
    let cards = machine.cards();
    assert_eq!(
        (cards[0].name(), cards[0].via(), cards[0].problem()),
        ("vfio:0000:00:03.0", Via::Vfio, None)
    );
    machine.file("dev/vfio/noiommu-7", "").advises(name, "no IOMMU");
    machine.link(&format!("{folder}/physfn"), "0000:00:02.0").advises(name, "virtual function");
}

#[test]
fn the_first_card_is_a_drivable_one_and_never_one_that_would_be_reset() {
    let machine = Machine::new();
    machine.function(1, CONNECTX_3, Some("vfio-pci")).file("dev/vfio/7", "");
    machine.link("sys/bus/pci/devices/0000:00:01.0/iommu_group", "7");
    assert!(matches!(find(machine.0.path(), None), Err(Error::NoDevice { .. })));
    machine.function(2, CONNECTX_3, Some("mlx4_core")).device("mlx4_0", 2, "9");
    machine.function(3, CONNECTX_3, Some("mlx4_core")).device("mlx4_1", 3, "4");
    assert_eq!(find(machine.0.path(), None).unwrap().name(), "mlx4_1");
}
