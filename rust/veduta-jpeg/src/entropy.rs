//! Huffman-coded coefficients (T.81, annexes C and F): decoding DC, and skipping AC.

use memchr::memchr_iter;

/// The number of bits that index a lookup table.
const LOOKUP_BITS: u32 = 12;
/// The number of zero bytes after the data, so that the reader may look ahead.
const PADDING_LENGTH: usize = 24;
const COEFFICIENTS_PER_BLOCK: u32 = 64;
/// The advance of an end-of-block symbol. Added to a run of up to 63 coefficients, it fits a byte.
const END_OF_BLOCK: u32 = 128;

/// A scan's data without byte stuffing, split at restart markers.
pub struct RestartIntervals {
    bytes: Vec<u8>,
    offsets: Vec<usize>,
}

impl RestartIntervals {
    pub fn from_scan(scan: &[u8]) -> Option<Self> {
        let (mut bytes, mut offsets) = (Vec::with_capacity(scan.len() + PADDING_LENGTH), vec![0]);
        let mut start = 0;
        for position in memchr_iter(0xFF, scan) {
            let code @ (0 | 0xD0..=0xD7) = *scan.get(position + 1)? else {
                return None;
            };
            let is_stuffed = code == 0;
            bytes.extend_from_slice(&scan[start..position + usize::from(is_stuffed)]);
            if !is_stuffed {
                offsets.push(bytes.len());
            }
            start = position + 2;
        }
        bytes.extend_from_slice(&scan[start..]);
        offsets.push(bytes.len());
        bytes.extend([0; PADDING_LENGTH]);
        Some(Self { bytes, offsets })
    }

    /// Returns all bytes from the start of interval `index`, and the length of that interval.
    pub fn get(&self, index: usize) -> Option<(&[u8], usize)> {
        let (end, start) = (self.offsets.get(index + 1)?, self.offsets[index]);
        Some((&self.bytes[start..], end - start))
    }
}

/// A decoding table for a canonical Huffman code.
pub struct HuffmanTable {
    /// (length, symbol), indexed by the next `LOOKUP_BITS` bits. Length 0 means a longer code.
    short_codes: Box<[(u8, u8); 1 << LOOKUP_BITS]>,
    /// (first 16-bit value past the code, length, symbol) of the longer codes, in order.
    long_codes: Vec<(u32, u8, u8)>,
}

impl HuffmanTable {
    /// Builds the table from a `definition`: 16 code counts by length, followed by the symbols.
    pub fn new(definition: &[u8]) -> Option<Self> {
        let (counts, symbols) = definition.split_at(16);
        let lengths = (1..=16u8)
            .zip(counts)
            .flat_map(|(length, &count)| std::iter::repeat_n(length, count.into()));
        let mut table = Self {
            short_codes: Box::new([(0, 0); 1 << LOOKUP_BITS]),
            long_codes: Vec::new(),
        };
        let mut start = 0;
        for (length, &symbol) in lengths.zip(symbols) {
            let end = start + (1 << (16 - length));
            if u32::from(length) <= LOOKUP_BITS {
                let range = start >> (16 - LOOKUP_BITS)..end >> (16 - LOOKUP_BITS);
                table.short_codes.get_mut(range)?.fill((length, symbol));
            } else {
                table.long_codes.push((end as u32, length, symbol));
            }
            start = end;
        }
        Some(table)
    }

    /// Returns the length and symbol of the code in the most significant `bits`.
    #[inline(always)]
    fn decode_symbol(&self, bits: u64) -> Option<(u32, u8)> {
        let (mut length, mut symbol) = self.short_codes[(bits >> (64 - LOOKUP_BITS)) as usize];
        if length == 0 {
            let prefix = (bits >> 48) as u32;
            let index = self.long_codes.partition_point(|&(end, ..)| end <= prefix);
            (_, length, symbol) = *self.long_codes.get(index)?;
        }
        Some((length.into(), symbol))
    }
}

/// An AC Huffman table, with the combined effect of all symbols that start in `LOOKUP_BITS` bits.
pub struct AcSkipTable {
    huffman: HuffmanTable,
    /// (bit count, coefficient count). A count of 64 means that one symbol must be decoded instead.
    skips: Box<[(u8, u8); 1 << LOOKUP_BITS]>,
}

impl AcSkipTable {
    pub fn new(huffman: HuffmanTable) -> Self {
        let mut skips = Box::new([(0, COEFFICIENTS_PER_BLOCK as u8); 1 << LOOKUP_BITS]);
        for (bits, skip) in skips.iter_mut().enumerate() {
            let (mut bit_count, mut coefficient_count) = (0, 0);
            while bit_count < LOOKUP_BITS && coefficient_count < COEFFICIENTS_PER_BLOCK {
                let (length, symbol) =
                    huffman.short_codes[(bits << bit_count) % (1 << LOOKUP_BITS)];
                let (value_bits, advance) = parse_ac_symbol(symbol);
                let is_complete = length > 0 && bit_count + u32::from(length) <= LOOKUP_BITS;
                coefficient_count += advance;
                if !is_complete
                    || (COEFFICIENTS_PER_BLOCK..END_OF_BLOCK).contains(&coefficient_count)
                {
                    break;
                }
                bit_count += u32::from(length) + value_bits;
                *skip = (bit_count as u8, coefficient_count as u8);
            }
        }
        Self { huffman, skips }
    }
}

/// Returns the number of value bits after an AC `symbol`, and the coefficients that it advances.
#[inline(always)]
fn parse_ac_symbol(symbol: u8) -> (u32, u32) {
    match (u32::from(symbol >> 4), u32::from(symbol & 15)) {
        (0..15, 0) => (0, END_OF_BLOCK),
        (zero_count, value_bits) => (value_bits, zero_count + 1),
    }
}

/// A bit reader whose buffer always starts with at least 25 bits of the stream.
pub struct BitReader<'a> {
    bytes: &'a [u8],
    next_byte: usize,
    buffer: u64,
    buffered_bits: u32,
}

impl<'a> BitReader<'a> {
    #[inline(always)]
    pub fn new(bytes: &'a [u8]) -> Option<Self> {
        let mut reader = Self {
            bytes,
            next_byte: 0,
            buffer: 0,
            buffered_bits: 0,
        };
        reader.consume_bits(0)?;
        Some(reader)
    }

    pub fn bit_position(&self) -> usize {
        8 * self.next_byte - self.buffered_bits as usize
    }

    /// Consumes up to 31 bits, and returns the buffer as it was. Refilling here, after the table
    /// lookup has started, keeps the load off the dependency chain between symbols.
    #[inline(always)]
    fn consume_bits(&mut self, bit_count: u32) -> Option<u64> {
        let next_bytes = self.bytes.get(self.next_byte..self.next_byte + 8)?;
        let word = u64::from_be_bytes(*next_bytes.first_chunk()?);
        let refilled = self.buffer | word >> self.buffered_bits;
        self.next_byte += (63 - self.buffered_bits as usize) >> 3;
        self.buffered_bits = (self.buffered_bits | 56) - bit_count;
        self.buffer = refilled << bit_count;
        Some(refilled)
    }

    /// Decodes the difference between a block's DC coefficient and the previous block's.
    #[inline(always)]
    pub fn read_dc_difference(&mut self, table: &HuffmanTable) -> Option<i32> {
        let (length, value_bits @ 0..=15) = table.decode_symbol(self.buffer)? else {
            return None;
        };
        let bits = self.consume_bits(length + u32::from(value_bits))? << length;
        let value = (bits >> 1 >> (63 - value_bits)) as i32;
        // Values that start with a zero bit are negative.
        Some(value - ((1 << value_bits) - 1) * i32::from(bits >> 63 == 0))
    }

    /// Skips the 63 AC coefficients of a block.
    #[inline(always)]
    pub fn skip_ac_coefficients(&mut self, table: &AcSkipTable) -> Option<()> {
        let mut index = 1;
        loop {
            let (bit_count, advance) = table.skips[(self.buffer >> (64 - LOOKUP_BITS)) as usize];
            let next_index = index + u32::from(advance);
            if next_index < COEFFICIENTS_PER_BLOCK {
                self.consume_bits(bit_count.into())?;
                index = next_index;
            } else if (END_OF_BLOCK..END_OF_BLOCK + COEFFICIENTS_PER_BLOCK).contains(&next_index) {
                return self.consume_bits(bit_count.into()).map(drop);
            } else {
                // A long code, or a full block, which has no end symbol: the skip may overshoot.
                let (length, symbol) = table.huffman.decode_symbol(self.buffer)?;
                let (value_bits, advance) = parse_ac_symbol(symbol);
                self.consume_bits(length + value_bits)?;
                index += advance;
                if index >= COEFFICIENTS_PER_BLOCK {
                    return Some(());
                }
            }
        }
    }
}
