#!/bin/sh
# Usage: gpu-bundle.sh BUILD
# Packs what bench/gpu_check.py needs into BUILD/gpu-check/ and BUILD/gpu-check.tar.gz. The machine
# that runs it supplies the driver, PyTorch, a C library no older than this one, and unless
# WITH_CUBLAS=1, cuBLAS.
set -eu
build=$1
bundle=$build/gpu-check
rm -rf "$bundle"
mkdir -p "$bundle/bin" "$bundle/libraries"

for file in overspill timed_overspill check_gpu_ops liboverspill-cuda.so; do
    strip --strip-debug -o "$bundle/bin/$file" "$build/$file"
done
cp /usr/bin/time "$bundle/bin/"
ldd "$build/overspill" | awk '$2 == "=>" && $1 !~ /^lib(c|m|dl|pthread|rt|resolv)\.so/ { print $3 }' |
    xargs cp -t "$bundle/libraries"
if [ "${WITH_CUBLAS:-}" = 1 ]; then
    ldd "$build/liboverspill-cuda.so" | awk '$1 ~ /^libcublas/ { print $3 }' |
        xargs cp -t "$bundle/libraries"
fi
package=$bundle/bin/python/overspill
mkdir -p "$package/lib"
cp -R "$(dirname "$0")"/../python/overspill/. "$(dirname "$0")/../include" "$package/"
strip --strip-debug -o "$package/lib/liboverspill.so.0" "$build/liboverspill.so.0"
for module in __init__ gpu_check peers/gpu support/call support/checklist support/cores \
    support/harness support/machine support/offloaded_gpu support/shapes; do
    install -D -m 644 "$(dirname "$0")/../bench/$module.py" "$bundle/bench/$module.py"
done

cat >"$bundle/run" <<'END'
#!/bin/sh
here=$(dirname "$(readlink -f "$0")")
python=${PYTHON:-python3}
if ! "$python" -c 'import importlib.util as u; exit(not all(map(u.find_spec, ["numpy", "torch"])))'; then
    echo "gpu-check needs PyTorch and NumPy; set PYTHON to an interpreter that has them" >&2
    exit 1
fi
OVERSPILL_BUILD=$here/bin PATH=$here/bin:$PATH exec "$python" "$here/bench/gpu_check.py" "$@"
END
chmod +x "$bundle/run"
tar -czf "$bundle.tar.gz" -C "$build" gpu-check
du -h "$bundle.tar.gz"
