//! This module finds where the running kernel keeps the fields of a bio, from its BTF.
//!
//! It walks the types in place. Building a model of all of them would take more memory than the
//! rest of an agent.

use std::io;
use std::sync::OnceLock;

pub(super) const PATH: &str = "/sys/kernel/btf/vmlinux";

/// The fields are byte offsets.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    /// This is the BTF id of the tracepoint `block_bio_queue`.
    pub tracepoint: u32,
    pub bio_operation: i16,
    pub bio_sector: i16,
    pub bio_bytes: i16,
    pub bio_device: i16,
    pub device_number: i16,
}

impl Layout {
    pub fn of_kernel() -> io::Result<Self> {
        static KNOWN: OnceLock<Layout> = OnceLock::new();
        if let Some(known) = KNOWN.get() {
            return Ok(*known);
        }
        let unknown = || io::Error::other("it does not describe a bio as Holdfast knows it");
        let layout = Self::parse(&std::fs::read(PATH)?).ok_or_else(unknown)?;
        Ok(*KNOWN.get_or_init(|| layout))
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let types = Types::parse(bytes)?;
        let bio = types.find(STRUCT, "bio")?;
        let device = types.find(STRUCT, "block_device")?;
        Some(Self {
            tracepoint: types.find(TYPEDEF, "btf_trace_block_bio_queue")?,
            bio_operation: types.field(bio, &["bi_opf"], 4)?,
            bio_sector: types.field(bio, &["bi_iter", "bi_sector"], 8)?,
            bio_bytes: types.field(bio, &["bi_iter", "bi_size"], 4)?,
            bio_device: types.field(bio, &["bi_bdev"], 8)?,
            device_number: types.field(device, &["bd_dev"], 4)?,
        })
    }
}

const POINTER: u32 = 2;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const TYPEDEF: u32 = 8;
/// A typedef, `volatile`, `const`, `restrict` and a tag only refer to another type.
const ALIASES: [u32; 5] = [TYPEDEF, 9, 10, 11, 18];
const MAX_UNNAMED_MEMBERS: usize = 256;

type Word = [u8; 4];

#[derive(Clone, Copy)]
struct Type<'a> {
    name: u32,
    kind: u32,
    /// This is a size or the id of another type, as the kind decides.
    size_or_type: u32,
    details: &'a [Word],
}

impl<'a> Type<'a> {
    /// Returns the first type, and the words that follow it.
    fn split(words: &'a [Word]) -> Option<(Self, &'a [Word])> {
        let (head, rest) = words.split_first_chunk()?;
        let [name, information, size_or_type] = head.map(u32::from_ne_bytes);
        let (kind, count) = ((information >> 24) & 0x7f, (information & 0xff_ffff) as usize);
        let length = match kind {
            2 | 7..=12 | 16 | 18 => 0,
            1 | 14 | 17 => 1,
            3 => 3,
            6 | 13 => count.checked_mul(2)?,
            STRUCT | UNION | 15 | 19 => count.checked_mul(3)?,
            _ => return None,
        };
        let (details, rest) = rest.split_at_checked(length)?;
        Some((Self { name, kind, size_or_type, details }, rest))
    }
}

struct Types<'a> {
    words: &'a [Word],
    /// This has the position of each type, of which the first has the id 1.
    starts: Vec<u32>,
    names: &'a [u8],
}

impl<'a> Types<'a> {
    fn parse(bytes: &'a [u8]) -> Option<Self> {
        let header: &[Word; 6] = bytes.as_chunks().0.first_chunk()?;
        let [_, header_bytes, types_at, types_bytes, names_at, names_bytes] =
            header.map(|word| u32::from_ne_bytes(word) as usize);
        let section = |at: usize, length| bytes.get(header_bytes..)?.get(at..)?.get(..length);
        let words = section(types_at, types_bytes)?.as_chunks().0;
        let (mut starts, mut rest) = (Vec::new(), words);
        // A kind that is newer than this code ends the walk, and what came before it may do.
        while let Some((_, after)) = Type::split(rest) {
            starts.push(words.len().checked_sub(rest.len())?.try_into().ok()?);
            rest = after;
        }
        Some(Self { words, starts, names: section(names_at, names_bytes)? })
    }

    fn get(&self, id: u32) -> Option<Type<'a>> {
        let start = *self.starts.get(id.checked_sub(1)? as usize)?;
        Some(Type::split(self.words.get(start as usize..)?)?.0)
    }

    fn is_named(&self, name: u32, wanted: &str) -> bool {
        let rest = self.names.get(name as usize..).unwrap_or_default();
        rest.strip_prefix(wanted.as_bytes()).is_some_and(|after| after.first() == Some(&0))
    }

    fn find(&self, kind: u32, name: &str) -> Option<u32> {
        let mut all = (1..).map_while(|id| Some((id, self.get(id)?)));
        Some(all.find(|(_, one)| one.kind == kind && self.is_named(one.name, name))?.0)
    }

    fn without_aliases(&self, id: u32) -> Option<Type<'a>> {
        let chain = std::iter::successors(self.get(id), |alias| self.get(alias.size_or_type));
        chain.take(32).find(|one| !ALIASES.contains(&one.kind))
    }

    /// Returns a member's type and its offset in bits. It also looks inside unnamed members.
    fn member(&self, owner: u32, wanted: &str) -> Option<(u32, u32)> {
        let mut owners = vec![(owner, 0_u32)];
        // The limit ends the search in a type that claims to contain itself.
        for _ in 0..MAX_UNNAMED_MEMBERS {
            let (owner, start) = owners.pop()?;
            let owner =
                self.without_aliases(owner).filter(|one| [STRUCT, UNION].contains(&one.kind));
            for member in owner.iter().flat_map(|owner| owner.details.as_chunks().0) {
                let [name, id, bits] = member.map(u32::from_ne_bytes);
                let found = (id, start.checked_add(bits)?);
                if name == 0 {
                    owners.push(found);
                } else if self.is_named(name, wanted) {
                    return Some(found);
                }
            }
        }
        None
    }

    /// Returns the offset of a field that has this size. A bit field's offset has its width in the
    /// top byte, and so is refused as too large.
    fn field(&self, owner: u32, path: &[&str], size: u32) -> Option<i16> {
        let (id, bits) = path.iter().try_fold((owner, 0_u32), |(owner, bits), name| {
            let (id, inner_bits) = self.member(owner, name)?;
            Some((id, bits.checked_add(inner_bits)?))
        })?;
        let found = self.without_aliases(id)?;
        let found_size = if found.kind == POINTER { usize::BITS / 8 } else { found.size_or_type };
        (found_size == size && bits.is_multiple_of(8)).then_some(bits / 8)?.try_into().ok()
    }
}

#[cfg(test)]
#[allow(clippy::arithmetic_side_effects, clippy::cast_possible_truncation)]
mod tests {
    use super::*;

    const NAMES: &str = "\0bio\0block_device\0btf_trace_block_bio_queue\0bi_opf\0bi_iter\0bi_sector\0bi_size\0bi_bdev\0bd_dev\0";

    /// The bio's iterator lies in an unnamed member, which has the type `unnamed`.
    fn sample(unnamed: u32) -> Vec<u8> {
        let name = |name: &str| NAMES.find(&format!("\0{name}\0")).unwrap() as u32 + 1;
        let of = |own, members: &[(&str, u32, u32)]| {
            let head = [own, STRUCT << 24 | members.len() as u32, 64];
            let fields = members
                .iter()
                .map(|&(text, id, bits)| [if text.is_empty() { 0 } else { name(text) }, id, bits]);
            [head].into_iter().chain(fields).flatten().collect()
        };
        let types: [Vec<u32>; 8] = [
            vec![0, 1 << 24, 4, 32],
            vec![0, 1 << 24, 8, 64],
            vec![0, POINTER << 24, 7],
            of(0, &[("bi_sector", 2, 0), ("bi_size", 1, 64)]),
            of(0, &[("bi_iter", 4, 64)]),
            of(name("bio"), &[("bi_bdev", 3, 64), ("bi_opf", 1, 128), ("", unnamed, 192)]),
            of(name("block_device"), &[("bd_dev", 1, 32)]),
            vec![name("btf_trace_block_bio_queue"), TYPEDEF << 24, 3],
        ];
        let words = types.concat();
        let length = words.len() as u32 * 4;
        let header = [0, 24, 0, length, length, NAMES.len() as u32];
        header.into_iter().chain(words).flat_map(u32::to_ne_bytes).chain(NAMES.bytes()).collect()
    }

    #[test]
    fn a_field_is_found_in_an_unnamed_member_and_a_type_that_contains_itself_is_refused() {
        let Layout { tracepoint, bio_sector, bio_bytes, .. } = Layout::parse(&sample(5)).unwrap();
        assert_eq!((tracepoint, bio_sector, bio_bytes), (8, 32, 40));
        assert!(Layout::parse(&sample(6)).is_none());
    }

    #[test]
    fn fuzzed_types_are_refused_or_give_offsets_within_a_bio() {
        holdfast_test_support::fuzz(&[sample(5)], |bytes| {
            Layout::parse(bytes).inspect(|layout| assert!(layout.bio_sector >= 0)).is_some()
        });
    }
}
