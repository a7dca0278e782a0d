//! Classifies JPEG and PNG photos with no Python, and prints a CSV of `path,label,confidence`.
//!
//!     cargo run -p veduta --example classify -- MODEL PHOTO...
//!
//! It decodes as `veduta predict` does, but assumes sRGB, and full-range 16-bit samples.

use std::error::Error;
use std::io::Cursor;
use std::path::PathBuf;
use std::process::ExitCode;

use image::{DynamicImage, GrayImage, ImageDecoder, ImageFormat, ImageReader, Rgb, RgbImage};
use rayon::prelude::*;
use veduta::schema::Preprocessing;
use veduta::{Answer, ImageView, SceneModel};
use veduta_jpeg::{decode_block_means, parse_layout};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// A photo that is decoded at full size is then downscaled, but not below this area.
const MIN_DOWNSCALED_AREA: usize = 1 << 20;

fn main() -> ExitCode {
    classify_arguments().unwrap_or_else(|error| {
        eprintln!("{error}");
        ExitCode::FAILURE
    })
}

fn classify_arguments() -> Result<ExitCode> {
    let mut arguments = std::env::args_os().skip(1).map(PathBuf::from);
    let file = arguments.next().ok_or("usage: classify MODEL PHOTO...")?;
    let model = SceneModel::open(&file).map_err(|error| format!("{}: {error}", file.display()))?;
    let (mut table, mut status) = (
        csv::Writer::from_writer(std::io::stdout()),
        ExitCode::SUCCESS,
    );
    table.write_record(["path", "label", "confidence"])?;
    let paths: Vec<_> = arguments.collect();
    let answers: Vec<_> = paths
        .par_iter()
        .map(|path| classify_file(&model, &std::fs::read(path)?))
        .collect();
    for (path, answer) in paths.iter().zip(answers) {
        match answer {
            Ok(answer) => {
                let confidence = format!("{:.4}", answer.confidence());
                table.write_record([
                    &*path.to_string_lossy(),
                    &model.classes()[answer.class],
                    &confidence,
                ])?;
            }
            Err(error) => {
                eprintln!("{}: {error}", path.display());
                status = ExitCode::FAILURE;
            }
        }
    }
    table.flush()?;
    Ok(status)
}

fn classify_file(model: &SceneModel, file: &[u8]) -> Result<Answer> {
    let image = decode_photo(file, model.preprocessing())?;
    let (width, height, channels) = (
        image.width() as usize,
        image.height() as usize,
        image.color().channel_count(),
    );
    let photo = model.prepare(ImageView::new(
        image.as_bytes(),
        width,
        height,
        channels.into(),
    )?)?;
    Ok(model.classify(&photo)?)
}

/// Decodes `file` to upright 8-bit grey or RGB.
fn decode_photo(file: &[u8], preprocessing: &Preprocessing) -> Result<DynamicImage> {
    let reader = ImageReader::new(Cursor::new(file)).with_guessed_format()?;
    let is_jpeg = reader.format() == Some(ImageFormat::Jpeg);
    let mut decoder = reader.into_decoder()?;
    let orientation = decoder.orientation()?;
    let mut image = if is_jpeg {
        // This decoder reports a damaged file by unwinding.
        std::panic::catch_unwind(|| decode_reduced_jpeg(file, preprocessing).ok())
            .ok()
            .flatten()
            .ok_or("the JPEG is incomplete, damaged or CMYK")?
    } else {
        downscale_image(
            composite_on_white(DynamicImage::from_decoder(decoder)?),
            preprocessing,
        )
        .into()
    };
    image.apply_orientation(orientation);
    Ok(image)
}

/// Decodes a JPEG at the smallest scale that `preprocessing` allows.
fn decode_reduced_jpeg(file: &[u8], preprocessing: &Preprocessing) -> Result<DynamicImage> {
    // The decoder would fill the rest of a truncated file with grey.
    parse_layout(file)
        .filter(|layout| layout.has_every_scan && layout.end < file.len())
        .ok_or("truncated")?;
    let mut jpeg = mozjpeg::Decompress::new_mem(file)?;
    let (width, height) = jpeg.size();
    let is_large_enough = |&scale: &u8| {
        let thirds = if scale == 8 && preprocessing.draft {
            2
        } else {
            3
        };
        let area = (width / usize::from(scale)) * (height / usize::from(scale));
        3 * area >= thirds * compute_min_area(preprocessing)
    };
    let scale = [8, 4, 2].into_iter().find(is_large_enough).unwrap_or(1);
    let grey = preprocessing.grey || jpeg.components().len() == 1;
    if scale == 8
        && let Some(means) = decode_block_means(file, grey)
    {
        return build_image(means.shape[1], means.shape[0], grey, means.pixels);
    }
    jpeg.scale(8 / scale);
    let mut lines = if grey { jpeg.grayscale()? } else { jpeg.rgb()? };
    build_image(lines.width(), lines.height(), grey, lines.read_scanlines()?)
}

fn compute_min_area(preprocessing: &Preprocessing) -> usize {
    preprocessing.area * if preprocessing.draft { 1 } else { 2 }
}

fn build_image(width: usize, height: usize, grey: bool, pixels: Vec<u8>) -> Result<DynamicImage> {
    let (width, height) = (width as u32, height as u32);
    let image = match grey {
        true => GrayImage::from_raw(width, height, pixels).map(DynamicImage::from),
        false => RgbImage::from_raw(width, height, pixels).map(DynamicImage::from),
    };
    Ok(image.ok_or("too few pixels")?)
}

fn composite_on_white(image: DynamicImage) -> RgbImage {
    let image = image.into_rgba8();
    RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [red, green, blue, alpha] = image[(x, y)].0.map(u32::from);
        Rgb([red, green, blue]
            .map(|value| ((value * alpha + 255 * (255 - alpha) + 127) / 255) as u8))
    })
}

/// Downscales `image` by averaging square blocks of pixels.
fn downscale_image(image: RgbImage, preprocessing: &Preprocessing) -> RgbImage {
    let (width, height) = image.dimensions();
    let side =
        (image.len() / 3 / MIN_DOWNSCALED_AREA.max(compute_min_area(preprocessing))).isqrt() as u32;
    if side < 2 {
        return image;
    }
    let get_block_range = |block: u32, length: u32| block * side..length.min((block + 1) * side);
    RgbImage::from_fn(width.div_ceil(side), height.div_ceil(side), |x, y| {
        let pixels =
            get_block_range(y, height).flat_map(|y| get_block_range(x, width).map(move |x| (x, y)));
        let count = pixels.clone().count();
        Rgb(std::array::from_fn(|channel| {
            let sum: usize = pixels
                .clone()
                .map(|position| usize::from(image[position][channel]))
                .sum();
            ((sum + count / 2) / count) as u8
        }))
    })
}
