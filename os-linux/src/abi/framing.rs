//! The two envelopes that carry a command: the ioctl, and the older `write`.
//!
//! The kernel refuses `write` once a process has changed its credentials, so the ioctl is used
//! wherever there is one. That holds for Soft-RoCE's doorbell too, though `write` would be a little
//! faster: the kernel logs an error as it refuses.

use std::marker::PhantomData;

use zerocopy::IntoBytes;

use super::records;
use super::verbs::{EXTENDED, MrReply};

records! {
    IoctlHeader = "ib_uverbs_ioctl_hdr", 24 {
        length: u16, object_id: u16, method_id: u16, num_attrs: u16, reserved1: u64,
        driver_id: u32, reserved2: u32,
    }
    IoctlAttribute = "ib_uverbs_attr", 16 {
        attr_id: u16, len: u16, flags: u16, attr_data: u16, data: [u8; 8],
    }
    WriteHeader = "ib_uverbs_cmd_hdr", 8 { command: u32, in_words: u16, out_words: u16, }
    ExtendedHeader = "ib_uverbs_ex_cmd_hdr", 16 {
        response: u64, provider_in_words: u16, provider_out_words: u16, cmd_hdr_reserved: u32,
    }
}

/// The kinds of object in `ib_user_ioctl_cmds.h` whose methods are used here.
const DEVICE: u16 = 0;
const REGION: u16 = 7;
const ASYNC_EVENT: u16 = 16;
/// The attributes that carry the driver's part of any command.
const DRIVER_IN: u16 = 0x1000;
const DRIVER_OUT: u16 = 0x1001;

/// A command and the room for its reply. Each has a neutral part, and a part for the driver.
#[derive(Debug)]
pub struct Message<'a> {
    pub command: u32,
    pub request: &'a [u8],
    pub reply: &'a mut [u8],
    pub driver_request: &'a [u8],
    pub driver_reply: &'a mut [u8],
}

/// The argument of `RDMA_VERBS_IOCTL`, with the buffers that it points to borrowed.
#[derive(Debug)]
#[repr(C, align(8))]
pub struct Ioctl<'a> {
    header: IoctlHeader,
    attributes: [IoctlAttribute; 9],
    buffers: PhantomData<&'a mut [u8]>,
}

impl<'a> Ioctl<'a> {
    /// The type and the number in the ioctl's code.
    pub const CODE: (u32, u32) = (0x1b, 1);

    /// A method of a kind of object, with no attributes yet.
    pub fn method(object_id: u16, method_id: u16, driver_id: u32) -> Self {
        let length = size_of::<IoctlHeader>() as u16;
        let header = IoctlHeader { length, object_id, method_id, driver_id, ..Default::default() };
        Self { header, attributes: Default::default(), buffers: PhantomData }
    }

    /// Carries any command. Newer kernels refuse GET_CONTEXT in this form: `ib_init_ucontext` takes
    /// the command's number, which is attribute 2, for a list of descriptors.
    pub fn command(driver_id: u32, message: &'a mut Message<'_>) -> Self {
        const INVOKE_WRITE: u16 = 0;
        const CORE_IN: u16 = 0;
        const CORE_OUT: u16 = 1;
        const COMMAND: u16 = 2;
        Self::method(DEVICE, INVOKE_WRITE, driver_id)
            .constant(COMMAND, message.command.into())
            .input(CORE_IN, message.request)
            .output(CORE_OUT, message.reply)
            .input(DRIVER_IN, message.driver_request)
            .output(DRIVER_OUT, message.driver_reply)
    }

    /// Takes a context, and the count of completion vectors. It needs Linux 5.6.
    pub fn get_context(
        driver_id: u32,
        vectors: &'a mut u32,
        driver_request: &'a [u8],
        driver_reply: &'a mut [u8],
    ) -> Self {
        const GET_CONTEXT: u16 = 3;
        const NUM_COMP_VECTORS: u16 = 0;
        Self::method(DEVICE, GET_CONTEXT, driver_id)
            .output(NUM_COMP_VECTORS, vectors.as_mut_bytes())
            .input(DRIVER_IN, driver_request)
            .output(DRIVER_OUT, driver_reply)
    }

    /// Opens the file of asynchronous events, whose descriptor is then the [`handle`](Self::handle).
    /// A context's first such file gets the events of all its objects.
    pub fn open_events(driver_id: u32) -> Self {
        const ALLOC: u16 = 0;
        const FD_HANDLE: u16 = 0;
        Self::method(ASYNC_EVENT, ALLOC, driver_id).object(FD_HANDLE, 0)
    }

    /// Registers `length` bytes of the dma-buf `fd`, from `offset` on, under that same address. The
    /// region is then the [`handle`](Self::handle). It needs Linux 5.12.
    pub fn register_dmabuf(
        driver_id: u32,
        pd: u32,
        [offset, length]: [u64; 2],
        (fd, access): &'a (i32, u32),
        keys: &'a mut MrReply,
    ) -> Self {
        const REG_DMABUF_MR: u16 = 4;
        // The attributes are numbered in the order of `uverbs_attrs_reg_dmabuf_mr_cmd_attr_ids`.
        Self::method(REGION, REG_DMABUF_MR, driver_id)
            .object(0, 0)
            .object(1, pd)
            .constant(2, offset)
            .constant(3, length)
            .constant(4, offset)
            .input(5, fd.as_bytes())
            .input(6, access.as_bytes())
            .output(7, keys.lkey.as_mut_bytes())
            .output(8, keys.rkey.as_mut_bytes())
    }

    /// Names an object, or is where the kernel puts the handle of a new one.
    pub fn object(self, id: u16, handle: u32) -> Self {
        self.push(id, 0, u64::from(handle).to_ne_bytes())
    }

    /// The object that the first attribute names.
    pub fn handle(&self) -> u32 {
        u64::from_ne_bytes(self.attributes[0].data) as u32
    }

    pub fn constant(self, id: u16, value: u64) -> Self {
        self.attribute(id, size_of::<u64>(), value.to_ne_bytes())
    }

    /// An input that fits in the place of its pointer goes there.
    pub fn input(self, id: u16, bytes: &'a [u8]) -> Self {
        let mut data = [0; 8];
        match data.get_mut(..bytes.len()) {
            Some(inline) => inline.copy_from_slice(bytes),
            None => data = address(bytes.as_ptr()),
        }
        self.attribute(id, bytes.len(), data)
    }

    pub fn output(self, id: u16, room: &'a mut [u8]) -> Self {
        self.attribute(id, room.len(), address(room.as_mut_ptr()))
    }

    fn attribute(self, id: u16, len: usize, data: [u8; 8]) -> Self {
        if len == 0 { self } else { self.push(id, len, data) }
    }

    fn push(mut self, attr_id: u16, len: usize, data: [u8; 8]) -> Self {
        const MANDATORY: u16 = 1;
        self.attributes[usize::from(self.header.num_attrs)] =
            IoctlAttribute { attr_id, len: len as u16, flags: MANDATORY, attr_data: 0, data };
        self.header.num_attrs += 1;
        self.header.length += size_of::<IoctlAttribute>() as u16;
        self
    }
}

fn address(pointer: *const u8) -> [u8; 8] {
    (pointer.expose_provenance() as u64).to_ne_bytes()
}

impl Message<'_> {
    /// Frames the command for `write`, has `send` deliver it, and sorts out the reply. In this
    /// form the driver's part directly follows the neutral one, in both directions.
    pub fn write<E>(&mut self, send: impl FnOnce(&[u8]) -> Result<(), E>) -> Result<(), E> {
        /// More than any command or reply. It keeps Soft-RoCE's doorbell off the heap.
        const ROOM: usize = 512;
        const HEADER: usize = size_of::<WriteHeader>();
        let (mut frame, mut answer) = ([0; ROOM], [0; ROOM]);
        let answer = &mut answer[..self.reply.len() + self.driver_reply.len()];
        // An extended command counts each of its parts apart, in longer words, and has a second header.
        let is_extended = self.command & EXTENDED != 0;
        let words = |bytes: usize| (bytes / if is_extended { 8 } else { 4 }) as u16;
        let [provider_in_words, provider_out_words] =
            [self.driver_request.len(), self.driver_reply.len()].map(words);
        let second = ExtendedHeader { provider_in_words, provider_out_words, ..Default::default() };
        let second = if is_extended { second.as_bytes() } else { &[] };
        let frame =
            &mut frame[..HEADER + second.len() + self.request.len() + self.driver_request.len()];
        let counted = if is_extended {
            [self.request.len(), self.reply.len()]
        } else {
            [frame.len(), answer.len()]
        };
        let [in_words, out_words] = counted.map(words);
        let header = WriteHeader { command: self.command, in_words, out_words };
        let parts = [header.as_bytes(), second, self.request, self.driver_request];
        frame.iter_mut().zip(parts.into_iter().flatten()).for_each(|(to, from)| *to = *from);
        if !answer.is_empty() {
            frame[HEADER..][..size_of::<u64>()].copy_from_slice(&address(answer.as_mut_ptr()));
        }
        send(frame)?;
        let (reply, driver_reply) = answer.split_at(self.reply.len());
        self.reply.copy_from_slice(reply);
        self.driver_reply.copy_from_slice(driver_reply);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromBytes;

    use super::*;

    #[test]
    fn an_ioctl_holds_short_inputs_points_to_long_ones_and_omits_empty_ones() {
        let (request, mut reply) = ([7; 16], [0; 8]);
        let (request_at, reply_at) = (address(request.as_ptr()), address(reply.as_ptr()));
        let mut message = Message {
            command: 19,
            request: &request,
            reply: &mut reply,
            driver_request: &[1, 2, 3, 4],
            driver_reply: &mut [],
        };
        let Ioctl { header, attributes, .. } = Ioctl::command(2, &mut message);
        assert_eq!((header.length, header.num_attrs, header.driver_id), (24 + 4 * 16, 4, 2));
        assert_eq!(
            attributes.map(|attribute| (attribute.attr_id, attribute.len, attribute.data))[..4],
            [
                (2, 8, 19u64.to_ne_bytes()),
                (0, 16, request_at),
                (1, 8, reply_at),
                (0x1000, 4, [1, 2, 3, 4, 0, 0, 0, 0])
            ]
        );
    }

    #[test]
    fn taking_a_context_passes_nothing_that_the_kernel_reads_as_descriptors() {
        let (mut vectors, mut reply) = (0, [0; 16]);
        let Ioctl { header, attributes, .. } =
            Ioctl::get_context(2, &mut vectors, &[1; 8], &mut reply);
        assert_eq!((header.object_id, header.method_id, header.num_attrs), (0, 3, 3));
        assert_eq!(attributes.map(|attribute| attribute.attr_id)[..3], [0, 0x1000, 0x1001]);
    }

    #[test]
    fn a_write_counts_words_and_puts_the_drivers_part_right_after_the_neutral_one() {
        let (mut reply, mut driver_reply) = ([0; 4], [0; 8]);
        let mut message = Message {
            command: 3,
            request: &[0; 8],
            reply: &mut reply,
            driver_request: &[9; 4],
            driver_reply: &mut driver_reply,
        };
        let kernel = |frame: &[u8]| {
            let (header, rest) = WriteHeader::read_from_prefix(frame).unwrap();
            assert_eq!(header, WriteHeader { command: 3, in_words: 5, out_words: 3 });
            let (at, rest) = u64::read_from_prefix(rest).unwrap();
            assert_eq!(rest, [9; 4]);
            let answer = std::ptr::with_exposed_provenance_mut::<[u8; 12]>(at as usize);
            // SAFETY: the header has just promised three words there.
            unsafe { answer.write(*b"coredriver!!") };
            Ok::<_, ()>(())
        };
        message.write(kernel).unwrap();
        assert_eq!((&reply, &driver_reply), (b"core", b"driver!!"));
    }

    #[test]
    fn an_extended_write_counts_each_part_apart_in_a_second_header() {
        let (reply, driver_reply) = (&mut [0; 24], &mut [0; 32]);
        let mut message = Message {
            command: EXTENDED | 18,
            request: &[7; 8],
            reply,
            driver_request: &[9; 16],
            driver_reply,
        };
        let kernel = |frame: &[u8]| {
            let (first, rest) = WriteHeader::read_from_prefix(frame).unwrap();
            let (second, rest) = ExtendedHeader::read_from_prefix(rest).unwrap();
            let words = [
                first.in_words,
                second.provider_in_words,
                first.out_words,
                second.provider_out_words,
            ];
            assert_eq!((words, rest), ([1, 2, 3, 4], &[[7; 8], [9; 8], [9; 8]].concat()[..]));
            if second.response == 0 { Err(()) } else { Ok(()) }
        };
        message.write(kernel).unwrap();
    }
}
