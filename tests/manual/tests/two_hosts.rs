//! The two-host program of `docs/getting-started.md`, on software cards and a loopback socket.

// Only its `main`, which opens a real card, does not run.
include!(concat!(env!("OUT_DIR"), "/two_hosts.rs"));

use bareverbs_model::{Fabric, Model};

#[test]
fn the_client_reads_the_servers_greeting() -> Result<()> {
    for &model in Model::ALL {
        let [server_card, client_card] = Fabric::new().open_pair(model)?;
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let tcp = TcpStream::connect(listener.local_addr()?)?;
        let (accepted, _) = listener.accept()?;
        let serving = std::thread::spawn(move || server(&server_card, accepted).unwrap());
        assert_eq!(client(&client_card, tcp)?, "hello", "{model}");
        serving.join().unwrap();
    }
    Ok(())
}
