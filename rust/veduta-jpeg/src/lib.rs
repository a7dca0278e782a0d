//! DC-only JPEG decoding: an image at 1/8 scale, from the mean of each 8×8 block (ITU-T T.81).
//!
//! A block's mean is 128 + DC·q/8. General decoders use that too, but still decode the other 63
//! coefficients one by one, which takes half as long as decoding the whole photo. Here they are
//! skipped several at a time, and in a progressive file not read at all.
//!
//! Luma equals libjpeg's at scale 1/8, to within two levels for a progressive file, whose last DC
//! bits are ignored. Subsampled chroma is repeated, not interpolated.
//!
//! [`parse_layout`] also lets any decoder detect a truncated file.

mod entropy;
mod header;
mod layout;
mod markers;

use fearless_simd::{Simd, dispatch};
use fearless_simd_macros::simd;
use veduta_kernels::isa;

use entropy::{BitReader, RestartIntervals};
use header::Header;
pub use layout::{Layout, parse_layout};

/// An image with one grey byte or three RGB bytes per pixel.
#[derive(Debug, PartialEq, Eq)]
pub struct DecodedImage {
    /// Height, width and channels.
    pub shape: [usize; 3],
    /// The bytes in row-major order.
    pub pixels: Vec<u8>,
}

/// Returns the block means of a JPEG `file`: luma if it is grey or `grey` is set, and otherwise RGB.
///
/// `None` means that it needs a general decoder: it is damaged, or of a rare kind such as CMYK,
/// arithmetic-coded, or with its components in separate scans.
pub fn decode_block_means(file: &[u8], grey: bool) -> Option<DecodedImage> {
    let layout = parse_layout(file).filter(|layout| layout.has_every_scan)?;
    let (header, remaining) = Header::parse(file)?;
    let luma = &header.components[0];
    let is_progressive = luma.ac_table.is_none();
    let scan_end = if is_progressive {
        layout.first_scan_end
    } else {
        layout.end
    };
    let scan = file.get(file.len() - remaining.len()..scan_end)?;
    // Every block takes at least one bit, which bounds the memory that a corrupt header can claim.
    if header.mcu_counts.iter().product::<usize>() > 8 * scan.len() {
        return None;
    }
    let intervals = RestartIntervals::from_scan(scan)?;
    let DecodedScan {
        planes,
        unused_bytes,
    } = dispatch!(isa::get_level(), simd => decode_scan(simd, &header, &intervals))?;
    // A progressive file's last scan is not decoded here, so its padding cannot be verified.
    if layout
        .suspected_padding
        .contains(&(scan_end - unused_bytes))
        || (is_progressive && !layout.suspected_padding.is_empty())
    {
        return None;
    }
    let channel_count = if grey { 1 } else { planes.len() };
    let [width, height] = header.size.map(|side| side.div_ceil(8));
    let [x_factor, y_factor] = luma.sampling_factors;
    let mut pixels = Vec::with_capacity(height * width * channel_count);
    for y in 0..height {
        let luma_row = &planes[0][y * header.mcu_counts[0] * x_factor..][..width];
        if channel_count == 1 {
            pixels.extend_from_slice(luma_row);
            continue;
        }
        let chroma_start = y / y_factor * header.mcu_counts[0];
        let [cb_row, cr_row] = [1, 2].map(|plane| &planes[plane][chroma_start..]);
        for (lumas, (&cb, &cr)) in luma_row.chunks(x_factor).zip(cb_row.iter().zip(cr_row)) {
            let offsets = compute_rgb_offsets(cb, cr);
            for &value in lumas {
                pixels.extend(offsets.map(|offset| clamp_to_u8(i32::from(value) + offset)));
            }
        }
    }
    Some(DecodedImage {
        shape: [height, width, channel_count],
        pixels,
    })
}

struct DecodedScan {
    /// Each component's block means, padded to whole minimum coded units (MCUs).
    planes: Vec<Vec<u8>>,
    /// The number of bytes in the scan after its last block.
    unused_bytes: usize,
}

#[simd]
fn decode_scan<S: Simd>(
    _: S,
    header: &Header,
    intervals: &RestartIntervals,
) -> Option<DecodedScan> {
    let [mcus_per_row, mcus_per_column] = header.mcu_counts;
    let mcu_count = mcus_per_row * mcus_per_column;
    let components = &header.components;
    let mut planes: Vec<_> = components
        .iter()
        .map(|component| vec![0; mcu_count * component.sampling_factors.iter().product::<usize>()])
        .collect();
    let mcus_per_interval = match header.restart_interval {
        0 => mcu_count,
        restart_interval => restart_interval,
    };
    let mut unused_bytes = 0;
    for (interval, first_mcu) in (0..mcu_count).step_by(mcus_per_interval).enumerate() {
        let (bytes, interval_length) = intervals.get(interval)?;
        let mut reader = BitReader::new(bytes)?;
        let mut dc_values = [0i32; 3];
        for mcu in first_mcu..mcu_count.min(first_mcu + mcus_per_interval) {
            let (x, y) = (mcu % mcus_per_row, mcu / mcus_per_row);
            for ((component, plane), dc) in components.iter().zip(&mut planes).zip(&mut dc_values) {
                let [x_factor, y_factor] = component.sampling_factors;
                for row in y * y_factor..(y + 1) * y_factor {
                    for mean in &mut plane[(row * mcus_per_row + x) * x_factor..][..x_factor] {
                        *dc = dc.wrapping_add(reader.read_dc_difference(&component.dc_table)?);
                        let eighths = dc
                            .wrapping_mul(component.dc_scale)
                            .wrapping_add(component.dc_bias);
                        *mean = clamp_to_u8(eighths >> 3);
                        if let Some(ac_table) = &component.ac_table {
                            reader.skip_ac_coefficients(ac_table)?;
                        }
                    }
                }
            }
        }
        unused_bytes = interval_length.checked_sub(reader.bit_position().div_ceil(8))?;
    }
    Some(DecodedScan {
        planes,
        unused_bytes,
    })
}

/// Returns what JFIF's YCbCr conversion adds to luma for red, green and blue.
fn compute_rgb_offsets(cb: u8, cr: u8) -> [i32; 3] {
    let (cb, cr) = (i32::from(cb) - 128, i32::from(cr) - 128);
    [91_881 * cr, -22_554 * cb - 46_802 * cr, 116_130 * cb].map(|x| (x + (1 << 15)) >> 16)
}

#[inline(always)]
fn clamp_to_u8(value: i32) -> u8 {
    value.clamp(0, 255) as u8
}

#[cfg(test)]
mod tests {
    use super::*;
    use jpeg_encoder::{ColorType, Encoder};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn encode_jpeg(pixels: &[u8], colour_type: ColorType, restart_interval: u16) -> Vec<u8> {
        let mut file = Vec::new();
        let mut encoder = Encoder::new(&mut file, 89);
        encoder.set_restart_interval(restart_interval);
        encoder.encode(pixels, 40, 24, colour_type).unwrap();
        file
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..Default::default() })]

        #[test]
        fn decoder_returns_block_means_on_every_instruction_set(
            pixels in prop::collection::vec(any::<u8>(), 40 * 24),
            restart_interval in 0..5u16,
        ) {
            let file = encode_jpeg(&pixels, ColorType::Luma, restart_interval);
            for level in isa::detect_levels() {
                let image = isa::with_level(level, || decode_block_means(&file, false)).unwrap();
                prop_assert_eq!(image.shape, [3, 5, 1]);
                for (block, &mean) in image.pixels.iter().enumerate() {
                    let start = block / 5 * 8 * 40 + block % 5 * 8;
                    let offsets = (0..64).map(|i| start + i / 8 * 40 + i % 8);
                    let total: f32 = offsets.map(|offset| f32::from(pixels[offset])).sum();
                    prop_assert!((total / 64.0 - f32::from(mean)).abs() <= 1.0);
                }
            }
        }

        #[test]
        fn decoder_rejects_truncation_and_never_panics_on_corruption(
            pixels in prop::collection::vec(any::<u8>(), 40 * 24 * 3),
            corruptions in prop::collection::vec((0..800usize, any::<u8>()), 1..40),
            length in any::<prop::sample::Index>(),
        ) {
            let file = encode_jpeg(&pixels, ColorType::Rgb, 2);
            let prefix = &file[..length.index(file.len() - 2)];
            for suffix in [&[][..], &[0xFF, 0xD9]] {
                prop_assert!(decode_block_means(&[prefix, suffix].concat(), false).is_none());
            }
            for (offset, byte) in corruptions {
                let mut corrupt_file = file.clone();
                corrupt_file[offset] = byte;
                if let Some(image) = decode_block_means(&corrupt_file, false) {
                    prop_assert_eq!(image.pixels.len(), image.shape.iter().product::<usize>());
                }
            }
        }
    }
}
