//! A key-value store that clients read with one-sided RDMA reads. The server's CPU takes no part
//! in a lookup.
//!
//! The table is open-addressed. A card reads a slot's bytes in no fixed order, even while the
//! server is writing them, so each slot carries a checksum and a torn one is read again.

use std::error::Error;
use std::time::Duration;

use bareverbs::{Access, Cq, Exposed, Pool, QpConfig, QueuePair, Remote, Request};
use bareverbs_model::{Fabric, Model};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const SLOTS: usize = 8;
/// A checksum and then `key=value`, padded with zeros. An empty slot is all zeros.
type Slot = [u8; 64];
const CHECKSUM_BYTES: usize = 4;

fn encode(key: &str, value: &str) -> Result<Slot> {
    let (mut slot, text) = ([0; size_of::<Slot>()], format!("{key}={value}"));
    let (checksum, body) = slot.split_at_mut(CHECKSUM_BYTES);
    body.get_mut(..text.len()).ok_or("the entry is too long")?.copy_from_slice(text.as_bytes());
    checksum.copy_from_slice(&crc32fast::hash(body).to_le_bytes());
    Ok(slot)
}

/// The key and the value, if the slot has any.
fn decode(slot: &[u8]) -> Result<Option<(&str, &str)>> {
    let (checksum, body) = slot.split_at(CHECKSUM_BYTES);
    if checksum != crc32fast::hash(body).to_le_bytes() && slot.iter().any(|&byte| byte != 0) {
        return Err("the slot is torn".into());
    }
    Ok(str::from_utf8(body)?.trim_end_matches('\0').split_once('='))
}

/// The offsets of the slots that a key may be in, likeliest first.
fn offsets(key: &str) -> impl Iterator<Item = usize> {
    let home = crc32fast::hash(key.as_bytes()) as usize % SLOTS;
    (home..home + SLOTS).map(|slot| slot % SLOTS * size_of::<Slot>())
}

/// The server's whole job.
fn put(table: &mut Exposed, key: &str, value: &str) -> Result<()> {
    for offset in offsets(key) {
        let mut slot: Slot = [0; _];
        table.read(offset, &mut slot)?;
        if decode(&slot)?.is_none_or(|(found, _)| found == key) {
            return Ok(table.write(offset, &encode(key, value)?)?);
        }
    }
    Err("the table is full".into())
}

struct Client {
    qp: QueuePair,
    cq: Cq,
    pool: Pool,
    table: Remote,
}

impl Client {
    fn get(&mut self, key: &str) -> Result<Option<String>> {
        for offset in offsets(key) {
            match self.read(offset).or_else(|_| self.read(offset))? {
                Some((found, value)) if found == key => return Ok(Some(value)),
                Some(_) => {}
                None => break,
            }
        }
        Ok(None)
    }

    fn read(&mut self, offset: usize) -> Result<Option<(String, String)>> {
        self.qp.post_send(Request::read(self.pool.take()?, self.table.offset(offset as u64)))?;
        let done = self.cq.wait(Duration::from_secs(1))?.success()?;
        Ok(decode(done.data())?.map(|(key, value)| (key.into(), value.into())))
    }
}

fn main() -> Result<()> {
    let [server, client] = Fabric::new().open_pair(Model::Mlx4)?;

    let (server_pd, server_cq) = (server.create_pd()?, server.create_cq(32)?);
    let server_qp = server_pd.create_qp(&server_cq, &server_cq, QpConfig::reliable())?;
    let mut table = server_pd.expose(SLOTS * size_of::<Slot>(), Access::REMOTE_READ)?;

    // Between two machines, the endpoints and `table.remote()` travel by any other means.
    let (pd, cq) = (client.create_pd()?, client.create_cq(32)?);
    let qp = pd.create_qp(&cq, &cq, QpConfig::reliable())?;
    qp.connect(&server_qp.endpoint()?)?;
    server_qp.connect(&qp.endpoint()?)?;
    let pool = pd.create_pool(1, size_of::<Slot>())?;
    let mut client = Client { qp, cq, pool, table: table.remote() };

    let capitals = [("Peru", "Lima"), ("Norway", "Oslo"), ("Ghana", "Accra"), ("Fiji", "Suva")];
    for (country, capital) in [("Peru", "Cusco")].iter().chain(&capitals) {
        put(&mut table, country, capital)?;
    }
    for (country, capital) in capitals {
        assert_eq!(client.get(country)?.as_deref(), Some(capital));
        println!("{country}: {capital}");
    }
    assert_eq!(client.get("Atlantis")?, None);
    Ok(())
}

#[test]
fn a_client_reads_what_the_server_put() -> Result<()> {
    main()
}
