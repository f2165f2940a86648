//! Reads, writes and atomics.

use std::io::ErrorKind;

use bareverbs_tokio::Access;
use tokio::task::JoinSet;

use crate::*;

/// More at once than the send queue holds: rust-rdma-io's `ring-send-queue-exhaustion`.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn many_tasks_share_one_connection_and_some_are_cancelled() {
    on_each(async |lab| {
        let (client, server) = lab.pair().await;
        let table = server.rdma().expose(8 + 100 * 32, Access::REMOTE).unwrap();
        let (range, memory) = (table.range(), client.peer_memory());
        let counter = range.slice(..8).unwrap();
        drop(client);
        let task = |index: u64| {
            let (memory, rdma) = (memory.clone(), lab.client.clone());
            async move {
                let (slot, bytes) = (range.slice(8 + 32 * index..).unwrap(), noise(index, 32));
                _ = tokio::time::timeout(
                    Duration::ZERO,
                    memory.read(rdma.buffer().unwrap(), range),
                )
                .await;
                memory.write(rdma.buffer_with(&bytes).unwrap(), slot).await.unwrap();
                let back = memory.read(rdma.buffer().unwrap(), slot.slice(..32).unwrap()).await;
                assert_eq!(back.unwrap()[..], bytes);
                memory.fetch_add(counter, 1).await.unwrap()
            }
        };
        let mut tickets = (0..100).map(task).collect::<JoinSet<_>>().join_all().await;
        tickets.sort_unstable();
        assert!(tickets.into_iter().eq(0..100));
        assert_eq!(
            (memory.compare_swap(counter, 100, 7).await.unwrap(), table.load_u64(0).unwrap()),
            (100, 7)
        );
    })
    .await;
}

#[tokio::test]
async fn a_wrong_range_harms_nothing_and_memory_that_has_gone_ends_the_connection() {
    on_each(async |lab| {
        let (mut client, mut server) = lab.pair().await;
        let table = server.rdma().expose(16, Access::REMOTE).unwrap();
        let (range, memory, buffer) =
            (table.range(), client.peer_memory(), || lab.client.buffer().unwrap());
        let small = lab.client.pd().create_pool(1, 15).unwrap().take().unwrap();
        let refusals = [
            memory.write(buffer(), range).await,
            memory.read(small, range).await.map(drop),
            memory.fetch_add(range, 1).await.map(drop),
            memory.fetch_add(range.slice(4..12).unwrap(), 1).await.map(drop),
        ];
        assert_eq!(refusals.map(|it| it.unwrap_err().kind()), [ErrorKind::InvalidInput; 4]);
        assert_eq!(memory.read(buffer(), range).await.unwrap()[..], [0; 16]);
        drop(table);
        assert_eq!(
            memory.read(buffer(), range).await.unwrap_err().kind(),
            ErrorKind::PermissionDenied
        );
        assert_eq!(client.recv().await.unwrap_err().kind(), ErrorKind::PermissionDenied);
        assert_eq!(server.recv().await.unwrap_err().kind(), ErrorKind::ConnectionReset);
    })
    .await;
}
