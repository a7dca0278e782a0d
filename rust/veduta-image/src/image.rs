//! Eight-bit images, grey or interleaved RGB.

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::{U8, U8x3};
use fast_image_resize::{FilterType, PixelTrait, ResizeAlg, ResizeOptions, Resizer};
use fearless_simd::{dispatch, prelude::*};
use fearless_simd_macros::simd;
use veduta_kernels::{Result, isa, require};

/// Borrowed pixels in row-major order, with interleaved channels.
#[derive(Clone, Copy)]
pub struct ImageView<'a> {
    pixels: &'a [u8],
    width: usize,
    height: usize,
    channels: usize,
}

/// Owned pixels in row-major order, with interleaved channels.
#[derive(Clone)]
pub struct Image {
    pixels: Vec<u8>,
    width: usize,
    height: usize,
    channels: usize,
}

impl Image {
    /// Borrows the image.
    pub fn view(&self) -> ImageView<'_> {
        let Self {
            width,
            height,
            channels,
            ..
        } = *self;
        ImageView {
            pixels: &self.pixels,
            width,
            height,
            channels,
        }
    }

    /// Sets every pixel that a box overlaps to `grey_level`. The box is left, top, right and
    /// bottom, in fractions of the image.
    pub fn fill_box(&mut self, [left, top, right, bottom]: [f32; 4], grey_level: u8) {
        let to_pixel_range = |start_fraction: f32, end_fraction: f32, length: usize| {
            let end = ((end_fraction * length as f32).ceil() as usize).min(length);
            ((start_fraction * length as f32) as usize).min(end)..end
        };
        let (columns, channels) = (to_pixel_range(left, right, self.width), self.channels);
        for y in to_pixel_range(top, bottom, self.height) {
            let row = &mut self.pixels[y * self.width * channels..];
            row[columns.start * channels..columns.end * channels].fill(grey_level);
        }
    }

    /// Consumes the image, and returns its bytes.
    pub fn into_pixels(self) -> Vec<u8> {
        self.pixels
    }
}

impl<'a> ImageView<'a> {
    /// Borrows `pixels`, which must have `width × height × channels` bytes and 1 or 3 `channels`.
    pub fn new(pixels: &'a [u8], width: usize, height: usize, channels: usize) -> Result<Self> {
        require!(
            matches!(channels, 1 | 3),
            "channels is {channels}; expected 1 or 3"
        );
        let valid_sides = 1..=i32::MAX as usize;
        require!(
            valid_sides.contains(&width)
                && valid_sides.contains(&height)
                && width * height * channels == pixels.len(),
            "{} bytes do not match a {width}×{height} image with {channels} channels",
            pixels.len()
        );
        Ok(Self {
            pixels,
            width,
            height,
            channels,
        })
    }

    /// The width in pixels.
    pub fn width(&self) -> usize {
        self.width
    }

    /// The height in pixels.
    pub fn height(&self) -> usize {
        self.height
    }

    /// One for grey, three for RGB.
    pub fn channels(&self) -> usize {
        self.channels
    }

    /// The bytes of all rows.
    pub fn pixels(&self) -> &'a [u8] {
        self.pixels
    }

    /// The bytes of row `y`.
    #[inline(always)]
    pub fn row(&self, y: usize) -> &'a [u8] {
        let length = self.width * self.channels;
        &self.pixels[y * length..][..length]
    }

    /// Returns an owned copy.
    pub fn to_image(self) -> Image {
        let Self {
            width,
            height,
            channels,
            ..
        } = self;
        Image {
            pixels: self.pixels.to_vec(),
            width,
            height,
            channels,
        }
    }

    /// Returns the ITU-R 601 luma, with Pillow's rounding.
    pub fn to_luma(self) -> Image {
        if self.channels == 1 {
            return self.to_image();
        }
        let pixels = dispatch!(isa::get_level(), simd => convert_to_luma(simd, self.pixels));
        Image {
            pixels,
            width: self.width,
            height: self.height,
            channels: 1,
        }
    }

    /// Resamples with an antialiased bicubic filter. A `width` or `height` of 0 is treated as 1.
    pub fn resize(self, width: usize, height: usize) -> Image {
        let (width, height) = (width.max(1), height.max(1));
        if (width, height) == (self.width, self.height) {
            return self.to_image();
        }
        let pixels = vec![0; width * height * self.channels];
        let mut target = Image {
            pixels,
            width,
            height,
            channels: self.channels,
        };
        match self.channels {
            1 => self.resize_into::<U8>(&mut target),
            _ => self.resize_into::<U8x3>(&mut target),
        }
        target
    }

    /// Downsamples to the means of 2×2 pixels. An odd last row or column is dropped, unless it is
    /// the only one.
    pub fn halve(self) -> Image {
        let (width, height, channels) = (self.width / 2, self.height / 2, self.channels);
        if width == 0 || height == 0 {
            return self.resize(width, height);
        }
        let pixels = match channels {
            1 => dispatch!(isa::get_level(), simd => halve_pixels::<_, 1>(simd, self)),
            _ => dispatch!(isa::get_level(), simd => halve_pixels::<_, 3>(simd, self)),
        };
        Image {
            pixels,
            width,
            height,
            channels,
        }
    }

    fn resize_into<P: PixelTrait>(self, target: &mut Image) {
        const SIZE_INVARIANT: &str = "buffers match their sizes";
        let source =
            TypedImageRef::<P>::from_buffer(self.width as u32, self.height as u32, self.pixels);
        let target = TypedImage::<P>::from_buffer(
            target.width as u32,
            target.height as u32,
            &mut target.pixels,
        );
        let options =
            ResizeOptions::new().resize_alg(ResizeAlg::Convolution(FilterType::CatmullRom));
        Resizer::new()
            .resize_typed(
                &source.expect(SIZE_INVARIANT),
                &mut target.expect(SIZE_INVARIANT),
                &options,
            )
            .expect(SIZE_INVARIANT);
    }
}

const WORD_SIZE: usize = size_of::<u64>();

#[simd]
fn halve_pixels<S: Simd, const CHANNELS: usize>(_: S, image: ImageView) -> Vec<u8> {
    let width = image.width / 2;
    let mut pixels = vec![0; width * (image.height / 2) * CHANNELS];
    let mean_count = (2 * width - 1) * CHANNELS;
    let mut means = vec![0; mean_count + 2 * CHANNELS + WORD_SIZE];
    for (y, output_row) in pixels.chunks_exact_mut(width * CHANNELS).enumerate() {
        // Computing the mean at every byte offset, then decimating, vectorises for any `CHANNELS`.
        let (upper, lower, row_means) = (
            image.row(2 * y),
            image.row(2 * y + 1),
            &mut means[..mean_count],
        );
        let corners =
            [upper, &upper[CHANNELS..], lower, &lower[CHANNELS..]].map(|row| &row[..mean_count]);
        for index in 0..mean_count {
            let mut sum = 2;
            for corner in corners {
                sum += u16::from(corner[index]);
            }
            row_means[index] = (sum / 4) as u8;
        }
        copy_even_pixels::<CHANNELS>(&means, output_row);
    }
    pixels
}

/// Copies pixels 0, 2, 4, … of `pixels`, which must end in [`WORD_SIZE`] bytes of padding.
#[inline(always)]
fn copy_even_pixels<const CHANNELS: usize>(pixels: &[u8], output: &mut [u8]) {
    if CHANNELS == 1 {
        for (output, &pair) in output.iter_mut().zip(pixels.as_chunks::<2>().0) {
            *output = u16::from_le_bytes(pair) as u8;
        }
        return;
    }
    // Four RGB pixels are read from three words, and written as one and a half.
    let (output_blocks, output_tail) = output.as_chunks_mut::<12>();
    let (input_blocks, _) = pixels.as_chunks::<24>();
    for (output, input_block) in output_blocks.iter_mut().zip(input_blocks) {
        let read_word = |offset: usize| {
            u64::from_le_bytes(
                input_block[offset..][..WORD_SIZE]
                    .try_into()
                    .expect("the slice has WORD_SIZE bytes"),
            )
        };
        let read_pixel = |offset: usize| {
            read_word(offset.min(16)) >> (8 * offset.saturating_sub(16)) & 0xff_ffff
        };
        let (low, high) = (
            read_pixel(0) | read_pixel(6) << 24 | read_pixel(12) << 48,
            read_pixel(12) >> 16 | read_pixel(18) << 8,
        );
        output[..WORD_SIZE].copy_from_slice(&low.to_le_bytes());
        output[WORD_SIZE..].copy_from_slice(&(high as u32).to_le_bytes());
    }
    let input_tail = pixels[24 * output_blocks.len()..].chunks(6);
    for (output, pair) in output_tail.chunks_mut(3).zip(input_tail) {
        output.copy_from_slice(&pair[..3]);
    }
}

#[simd]
fn convert_to_luma<S: Simd>(_: S, rgb: &[u8]) -> Vec<u8> {
    let mut grey = vec![0; rgb.len() / 3];
    for (grey, pixel) in grey.iter_mut().zip(rgb.as_chunks::<3>().0) {
        let [red, green, blue] = [pixel[0] as u32, pixel[1] as u32, pixel[2] as u32];
        *grey = ((19595 * red + 38470 * green + 7471 * blue + 0x8000) >> 16) as u8;
    }
    grey
}
