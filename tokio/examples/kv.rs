//! A key-value service. A client asks where a value lies, and reads it from the server's memory.
//!
//!     kv --listen 0.0.0.0:7471
//!     kv 192.0.2.1:7471 put colour blue
//!     kv 192.0.2.1:7471 get colour

use std::collections::HashMap;
use std::error::Error;
use std::sync::{Arc, Mutex};

use bareverbs_tokio::{Access, Exposed, RdmaListener, RdmaStream, RemoteRange};

type Result<T = ()> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// A value never changes, so a reader needs no lock. A new one takes its place.
struct Value {
    memory: Exposed,
    len: u64,
}

type Table = Arc<Mutex<HashMap<Vec<u8>, Arc<Value>>>>;

/// Answers one client. A request is `G` and a key, or `P`, a key, a zero and a value.
async fn serve(mut stream: RdmaStream, table: Table) -> Result {
    // The client may be reading this until it asks again, even if the key has a new value by then.
    let mut _lent;
    while let Some(request) = stream.recv().await? {
        let answer = match request.split_first() {
            Some((b'G', key)) => {
                _lent = table.lock().unwrap().get(key).cloned();
                let range = _lent.as_ref().map(|it| it.memory.range().slice(..it.len));
                range.transpose()?.map_or(Vec::new(), |range| range.to_bytes().into())
            }
            Some((b'P', rest)) => {
                let end = rest.iter().position(|&byte| byte == 0).ok_or("a put has no value")?;
                let (key, bytes) = (&rest[..end], &rest[end + 1..]);
                let mut memory = stream.rdma().expose(bytes.len().max(1), Access::REMOTE_READ)?;
                memory.write(0, bytes)?;
                let value = Value { memory, len: bytes.len() as u64 };
                table.lock().unwrap().insert(key.into(), Arc::new(value));
                Vec::new()
            }
            _ => return Err("an unknown request".into()),
        };
        stream.send(stream.rdma().buffer_with(&answer)?).await?;
    }
    Ok(())
}

/// Serves until it fails.
pub async fn server(mut listener: RdmaListener) -> Result {
    let table = Table::default();
    eprintln!("listening on {}", listener.local_addr());
    loop {
        let (stream, peer) = listener.accept().await?;
        let served = serve(stream, table.clone());
        tokio::spawn(async move { served.await.map_err(|error| eprintln!("{peer}: {error}")) });
    }
}

async fn ask(stream: &mut RdmaStream, parts: &[&str]) -> Result<Vec<u8>> {
    stream.send(stream.rdma().buffer_with(parts.concat().as_bytes())?).await?;
    Ok(stream.recv().await?.ok_or("the server has hung up")?.to_vec())
}

/// Asks where the value lies, and reads it.
pub async fn get(stream: &mut RdmaStream, key: &str) -> Result<String> {
    let answer = ask(stream, &["G", key]).await?;
    let range = RemoteRange::from_bytes(answer.try_into().or(Err("there is no such key"))?)?;
    let value = stream.peer_memory().read(stream.rdma().buffer()?, range).await?;
    Ok(String::from_utf8_lossy(&value).into())
}

/// Stores a value.
pub async fn put(stream: &mut RdmaStream, key: &str, value: &str) -> Result {
    ask(stream, &["P", key, "\0", value]).await.map(drop)
}

async fn run(args: &[&str]) -> Result {
    match *args {
        ["--listen", address] => server(RdmaListener::bind(address).await?).await?,
        [address, "get", key] => {
            println!("{}", get(&mut RdmaStream::connect(address).await?, key).await?)
        }
        [address, "put", key, value] => {
            put(&mut RdmaStream::connect(address).await?, key, value).await?
        }
        _ => Err("usage: kv --listen ADDRESS | kv ADDRESS get KEY | kv ADDRESS put KEY VALUE")?,
    }
    Ok(())
}

#[tokio::main]
async fn main() -> std::process::ExitCode {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let outcome = run(&args.iter().map(String::as_str).collect::<Vec<_>>()).await;
    u8::from(outcome.inspect_err(|error| eprintln!("error: {error}")).is_err()).into()
}
