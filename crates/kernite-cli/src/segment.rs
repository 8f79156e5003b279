//! `kernite predict` with a model that segments.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use kernite_nn::{Mask, Model};
use serde_json::json;

/// Where each picture's mask goes. The folder is made once it is clear that no mask replaces a picture or another mask.
pub fn mask_files(folder: &Path, pictures: &[PathBuf]) -> crate::Result<Vec<PathBuf>> {
    let real = |path: &Path| path.canonicalize().unwrap_or(path.into());
    let inputs: HashSet<_> = pictures.iter().flat_map(|picture| picture.canonicalize()).collect();
    let (mut sources, mut files) = (HashMap::new(), Vec::new());
    for picture in pictures {
        let mut name = picture.file_stem().unwrap_or_default().to_owned();
        name.push(".png");
        let file = folder.join(name);
        if inputs.contains(&real(&file)) {
            return Err(
                format!("a mask would replace the picture {}; give --out another folder", file.display()).into()
            );
        }
        if let Some(other) = sources.insert(file.clone(), picture).filter(|other| real(other) != real(picture)) {
            let [other, picture, file] = [other, picture, &file].map(|path| path.display());
            return Err(format!("the masks of {other} and {picture} would both be {file}").into());
        }
        files.push(file);
    }
    fs::create_dir_all(folder).map_err(|cause| format!("cannot create the folder {}: {cause}", folder.display()))?;
    Ok(files)
}

/// Says how much of the picture each of the `top` largest classes covers.
pub fn describe(
    model: &Model,
    picture: &Path,
    mask: &Mask,
    file: Option<&PathBuf>,
    top: usize,
    is_json: bool,
) -> String {
    let mut counts = [0usize; 256];
    mask.classes.iter().for_each(|&class| counts[usize::from(class)] += 1);
    let mut found = Vec::from_iter((0..counts.len()).filter(|&class| counts[class] > 0));
    found.sort_by_key(|&class| std::cmp::Reverse(counts[class]));
    let shares = found.into_iter().take(top).map(|class| (class, counts[class] as f64 / mask.classes.len() as f64));
    if is_json {
        let entry = |(index, share)| json!({ "index": index, "label": model.class(index), "share": share });
        let (file, mask) = (picture.to_string_lossy(), file.map(|file| file.to_string_lossy()));
        return json!({ "file": file, "mask": mask, "top": Vec::from_iter(shares.map(entry)) }).to_string();
    }
    let lines = shares.map(|(class, share)| format!("\n  {:5.1}%  {}", 100.0 * share, model.class(class)));
    let written = file.map(|file| format!(" -> {}", file.display()));
    [picture.display().to_string()].into_iter().chain(written).chain(lines).collect()
}
