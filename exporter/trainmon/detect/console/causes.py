"""The failure causes, and the phrases that name each in a log.

A phrase is a regular expression in lower case; phrases are separated by " | " or a line break. Spaces count for
nothing, in a phrase and in the log, so that a wrapped message still matches. "…" stands for a short gap.
"""

from dataclasses import dataclass

from trainmon.model.diagnosis import Cause
from trainmon.model.finding import Localized

# The other ranks report these when one rank has failed.
SYMPTOMS: tuple[Cause, ...] = ("nccl_timeout", "nccl_network", "rendezvous")


@dataclass(frozen=True)
class Declaration:
    summary: Localized
    restart_cures: bool  # Running the same command again has a fair chance.
    has_rank: bool = True  # This is False where the reporting rank is not the culprit.
    explains: tuple[Cause, ...] = ()  # These causes give way to this one, even if they were printed first.
    message: str = ""  # These phrases name the cause on any line.
    exception: str = ""  # These name it only in the message of an exception or a logged error.
    fatal_signal: str = ""  # These report a fatal signal that usually has this cause.
    secondary: str = ""  # These usually follow from another failure, so they count only if none is found.
    stop_signal: str = ""  # These report a request to stop, which a launcher also sends after a failure.
    exit_code: str = ""  # These are a launcher's report that something failed.


def _killed_by(number: int, name: str) -> str:
    """Return the phrases with which launchers and shells report a death by this signal."""
    return rf"""
        exitcode:? -{number}(?!\d) | return code =? -{number}(?!\d) | exit code:? (-{number}|{128 + number})(?!\d)
        exit status (-{number}|{128 + number}|{256 - number})(?!\d)
        exited with exit code {128 + number}(?!\d) | exited with code (-{number}|{128 + number})(?!\d)
        exited on signal {number}(?!\d) | died with <signals.{name} | terminated with signal {name}
        terminated by signal {number}(?!\d) | killed by signal:? {number}(?!\d)
    """


# If one line matches several causes with equal strength, the earliest here wins.
DECLARATIONS: dict[Cause, Declaration] = {
    "gpu_hardware": Declaration(
        Localized("A GPU had a hardware fault", "GPU 出现硬件故障"),
        restart_cures=False,
        explains=(*SYMPTOMS, "cuda_illegal_access", "driver_mismatch", "python_exception"),
        message=r"""
            uncorrectable (ecc|nvlink) error (encountered|detected) | error_?(ecc|nvlink)_?uncorrectable
            double bit ecc error(?!s)
            fallen off the bus | gpu is lost | gpu_is_lost | gpu requires reset | unable to determine the device handle
            xid (\(.{0,30}\))?:? (48|62|64|74|79|94|95|109|110|119|120|136|140|143|158),
            xid (\(.{0,30}\))?:? 1(4[4-9]|50),…(?<!non)fatal | invalid access of peer gpu memory over nvlink
            sxid (\(.{0,30}\))?:? \d+, fatal
            cuda error: (a )?(contained|uncontained) | rminitadapter failed | row remapping fail | gpu hang(?!s|ing)
            hbm multi.?bit ecc error | (hbm|memory|suspect) uce error | error code is 50705[345] | device lost heartbeat
        """,
    ),
    "shared_memory": Declaration(
        Localized("Shared memory ran out", "共享内存不足"),
        restart_cures=False,
        explains=SYMPTOMS,
        message=r"""
            bus error encountered in worker | killed by signal: bus error | unable to write to file </torch_
            unable to allocate shared memory | error while (creating|attaching to) shared memory
            failed to extend /dev/shm | no space left on device…/dev/shm | /dev/shm…no space left on device
            unable to (open|mmap) shared memory | unable to mmap…</torch_ | posix_fallocate failed…shm
        """,
        exception=r"""
            (insufficient|out of|not enough) shared memory | unable to resize file <(/torch|filename not)
            semlock…no space left
        """,
        fatal_signal=_killed_by(7, "sigbus")
        + r"bus error \(core dumped | (^|\d)bus error(?![:.]) | 总线错误 | caught signal 7\(",
    ),
    "cuda_oom": Declaration(
        Localized("GPU memory ran out", "显存不足"),
        restart_cures=False,
        explains=SYMPTOMS,
        message=r"""
            (cuda|hip|npu|xpu|mlu|musa|mps backend) out of memory(?!error) | (cuda|hip) error:? out of memory
            torch\.(cuda\.)?outofmemoryerror | cuda_error_out_of_memory | cudaerrormemoryallocation
            (cuda|hip) (runtime error|failure|error).{0,30}out of memory | _status_alloc_failed
            oom when allocating tensor(?!.{0,160}allocator(mkl)?cpu) | out of memory error on gpu
            resource_exhausted:…(out of memory|allocat) | ran out of memory in memory space
            failed to cuda (host )?(c|m)?alloc | no executable batch size found | cupy…outofmemoryerror
            no available memory for the cache blocks | free memory on device…less than desired
            memory guard, step…saved a checkpoint and stopped
            el0004: | error code is 207001 | device\(id:\d+\) memory isn't enough
        """,
        exception=r"""
            resourceexhaustederror…failed to allocate memory | dst tensor is not initialized
            failed to allocate memory…op: | (gpu|cuda|device)…out of memory | out of memory…(gpu|cuda|device)
            out of memory allocating | out of memory while trying to allocate
        """,
    ),
    "host_oom": Declaration(
        Localized(
            "The host ran out of memory, or the process was killed outright", "主机内存不足，或进程被强制终止"
        ),
        restart_cures=False,
        explains=SYMPTOMS,
        message=r"""
            defaultcpuallocator: (can't allocate|not enough) memory | \d oom.kill event | oomkilled(?!"?[:=]false)
            out of memory: kill(ed)? process | invoked oom-killer | oom-kill:constraint | task \d[\d,-]*: out of memory
            exceeded (job |step )?memory limit | std::bad_alloc | node running low on memory | term_memlimit
            killed due to memory pressure | low on resource: memory | rayoutofmemoryerror
            oom when allocating tensor…allocator (mkl)?cpu | job killed: v?mem | paging file is too small
        """,
        exception=r"""
            (?<!outof)memoryerror | (?<!failedwitherror)cannot allocate memory(?!instatictls)
            unable to allocate…for an array
            arrowmemoryerror | (m|re)alloc of size \d+ failed | fail to alloc memory of | 无法分配内存
        """,
        fatal_signal=_killed_by(9, "sigkill")
        + r"""
            killed by signal: killed | ^killed$ | line \d+: \d+ killed | ^\+?\d* killed (python|nohup|torchrun)
            task \d[\d,-]*: killed | 已杀死 | signal 9 \(sigkill\) received | workers are \{sigkill
            worker unexpectedly exits with a connection error
        """,
    ),
    "disk_full": Declaration(
        Localized("The disk is full", "磁盘空间不足"),
        restart_cures=False,
        explains=SYMPTOMS,
        message=r"""
            no space left on device | disk quota exceeded | pytorchstreamwriter failed writing | unexpected pos \d+ vs
            not enough space on the disk | low on resource: ephemeral | ephemeral local storage usage exceeds
            database or disk is full | usage of emptydir volume…exceeds | 设备上没有空间 | 超出磁盘限额
        """,
        exception=r"""
            not enough (free )?disk space | storagefull | quotaexceeded | \d requested and \d+ written
            iostream (stream )?error | errno (28|122)(?!\d) | file write failed | outofdiskerror
        """,
    ),
    "cuda_assert": Declaration(
        Localized("An assertion failed in a GPU kernel", "GPU 算子内部的断言失败"),
        restart_cures=False,
        explains=(*SYMPTOMS, "cuda_illegal_access"),
        message=r"""
            device-side assert triggered | thread: \[[\d,]+\]:? assertion | cuda_error_assert | cudaerrorassert
            \.cu:\d+:? assertion…failed
        """,
    ),
    "cuda_illegal_access": Declaration(
        Localized("A GPU kernel made an illegal memory access", "GPU 算子发生非法内存访问"),
        restart_cures=True,
        message=r"""
            illegal memory access | cuda_error_illegal_ | cudaerrorillegal | illegal instruction was encountered
            misaligned address | cuda_error_misaligned | unspecified launch failure | cuda_error_launch_failed
            memory access fault by gpu | xid (\(.{0,30}\))?:? (13|31), | warp illegal address
            address of the mte instruction is out of range | error code is 5070(15|35) | (aicore|vector core) exception
        """,
    ),
    "driver_mismatch": Declaration(
        Localized(
            "The GPU driver, CUDA and the framework do not fit together", "显卡驱动、CUDA 与框架不匹配"
        ),
        restart_cures=False,
        message=r"""
            driver on your system is too old | driver version is insufficient | driver/library version mismatch
            no kernel image is available | unsupported display driver | forward compatibility was attempted
            ptx was compiled with an unsupported toolchain | error 802: system not yet initialized
            is not compatible with the current pytorch installation | cuda_error_(system_driver|insufficient_driver)
            loaded runtime cudnn library…but source was compiled | does not match dso version
            couldn't communicate with the nvidia driver | unsatisfied condition: cuda
            (could not load|unable to load any of).{0,10}libcudnn | does not has any binary
            rocblas error: cannot read…tensilelibrary | hiperrornobinaryforgpu
        """,
        exception=r"""
            found no nvidia driver | no cuda gpus are available | no gpus found | not compiled with cuda enabled
            cudamismatchexception | detected cuda version…mismatches | compiled with different cuda
            installed cuda version…does not match | cudnn version incompatib | cudnn_status_\w*version_mismatch
            lib(cu|nv|nccl|ascend|hccl)[\w.-]*: cannot open shared object | undefined symbol:…(cuda|nccl|nvjit|c10)
            symbol…version lib(cu|nv) | invalid device function | no cuda-capable device | no cuda capable device
            cuda driver initialization failed | unable to initialize backend 'cuda | cuda setup failed
            dnn library initialization failed | no supported gpu backend found | cuda unknown error
            cudagetdevicecount failed | cudaerrorinitializationerror | cudaerrorinsufficientdriver
            cannot load (cudnn|cuda|nccl) (shared )?library
            unable to load cu(sparse|blas|solver|dnn|fft|pti) | outdated cuda installation
            unsupported gpu architecture | unsupported \.version | unexpected error from cudagetdevicecount
        """,
    ),
    "nan_loss": Declaration(
        Localized("The loss became NaN or infinite", "损失变为 NaN 或无穷大"),
        restart_cures=False,
        message=r"""
            loss scale already at minimum | minimum loss scale reached | invalid loss, terminating training
            loss (is|became|becomes?|was) (nan|inf(?!o)|non-?finite|not finite) | model diverged with loss
            nan loss (during|detected|encountered) | nan (detected|encountered) in (the )?loss
            non-?finite loss,? (ending|stopping) | found (nan|inf) in local | is not finite…signaling trainer to stop
        """,
        exception=r"""
            returned nan values | had (nan|inf) values | contains? (nan|either`inf`|infinity) | nan or inf | inf or nan
            nan/inf | non-?finite | nanloss | loss…(is|=|:)nan | (found|got|detected|encountered|result|are) nan
            invalid value \(nan\) | nan in summary | nans? (detected|found|encountered|in loss|gradient|values)
            cannot convert float nan | found invalid values:?…nan | floatingpointerror…(loss|gradients)
            matrix contains invalid numeric entries | training has diverged | unexpected result inf
        """,
    ),
    "ddp_mismatch": Declaration(
        Localized("The ranks disagree on the model or on a collective", "各 rank 的模型或集合通信操作不一致"),
        restart_cures=False,
        explains=SYMPTOMS,
        message=r"""
            expected to have finished reduction | expected to mark a variable ready only once
            ddp expects same model across all ranks | detected mismatch between collectives
            parameters that were not used in producing | appears not to match (sizes|strides) of the same param
            mismatched (allreduce|allgather|broadcast|data types|collective) | disagreement between rank
            forward order differs across ranks | has been marked as ready twice | training graph has changed
            op.preamble.length <= op.nbytes | message truncated: received | ei0005: | collective mismatch
            cannot apply desired operation due to shape mismatches | rank \d+ has different values for
        """,
    ),
    "checkpoint_corrupt": Declaration(
        Localized("A checkpoint is damaged or incomplete", "检查点文件损坏或不完整"),
        restart_cures=False,
        message=r"""
            pytorchstreamreader failed | error while deserializing header | the file might be corrupted
        """,
        exception=r"""
            invalid load key | pickle data was truncated | ran out of input | storage has wrong (byte )?size
            invalid magic number | datalosserror(?!.{0,80}record) | not an sstable | checksum does not match
            truncated file: eof | file signature not found | bad object header version | badzipfile
            unable to load weights from (pytorch )?checkpoint | headertoo(large|small) | metadataincompletebuffer
            (checkpoint|weights|model file|\.pth?|\.ckpt)…(corrupt|truncated|incomplete) | data_loss:
            (corrupt|corrupted|truncated|incomplete) checkpoint | unpack\(b\) received extra data
            unpack failed: incomplete input | is a zip archive \(did you mean | filename 'storages' not found
        """,
    ),
    "missing_file": Declaration(
        Localized("A file or directory is missing", "找不到文件或目录"),
        restart_cures=False,
        message=r"""
            can't open file…errno 2 | execve\(\):…no such file
        """,
        exit_code=r"(bash|sh|slurm_script):( line \d+:)? [^:]{1,200}: no such file or directory",
        exception=r"""
            filenotfounderror | no such file or directory | does not appear to have a file named | no file named
            is not a local folder | can't find a valid checkpoint | no valid checkpoint found
            (file|path|directory|folder|checkpoint|dataset)…(does not|doesn't|not) exist
            (file|path|directory|folder|checkpoint|dataset) (was )?not found
            (couldn't|could not|cannot|can't|unable to) find.{0,30}(file|path|directory|checkpoint)
            checkpoint (at|file|path)…not found
            failed to find any matching files | (entry|repository|dataset)notfounderror | missingconfigexception
            incorrect path_or_model_id | repo id must be in the form | can't load (the )?(tokenizer|config|model)
            cannot find the (file|path) specified | nosuchkey | 没有那个文件 | 找不到指定的
        """,
    ),
    "preempted": Declaration(
        Localized("The job was stopped from outside", "任务被外部终止"),
        restart_cures=True,
        has_rank=False,
        message=r"""
            cancelled at…due to (time limit|preemption|job requeue|node failure) | job killed: walltime
            term_(runlimit|preempt|owner) | reason:? (preempt|deadlineexceeded|nodeshutdown|terminationbykubelet)
            preempted by | (job|pod|instance|node|vm|worker) (was|has been|is being) preempted
            (spot|preemptible) (instance|vm|node) (was|is being) reclaimed
            spot (instance )?(interruption|termination) notice (received|detected) | imminent node shutdown
            termination is imminent
            received (a )?preemption (notice|signal) | active longer than specified deadline
        """,
        stop_signal=_killed_by(15, "sigterm")
        + r"""
            (job|step) [\d._]+ on .{1,60} cancelled at | received (15|1|signals.sig(term|hup)) death signal
            got signal: (15|1)(?!\d) | (received|caught) (signal:? )?sigterm | (received|caught) signal:? 15(?!\d)
            sigterm (signal )?received | this job is (preempted|timed-out) | reason:? evicted
            pod (was|has been|is being) evicted
            ^terminated$ | line \d+: \d+ (terminated|hangup) | task \d[\d,-]*: terminated | sigtermexception
            killed by signal: (terminated|hangup) | termination signal`? is detected | handling auto-requeue signal
            exiting program after receiving sigterm | 已终止
        """,
    ),
    "rendezvous": Declaration(
        Localized("The processes could not find each other", "各进程未能建立连接（rendezvous 失败）"),
        restart_cures=True,
        has_rank=False,
        message=r"""
            server socket has failed to listen | client socket has (timed out|failed to connect to any)
            error initializing torch.distributed using | rendezvous(timeout|closed|state)error
            timed out initializing process group | waiting for clients…joined | connectfullmesh failed
            barrier timed out…(connect|init|register) | ei0006: | ej000[13]: | get socket times out
            timed out waiting for (all )?(tasks|processes|mpirun) to start | duplicate gpu detected
            deadline_?exceeded…coordinationservice/registertask | no available node types can fulfill resource request
        """,
        exception=r"""
            address already in use | eaddrinuse | connect\(\) timed out | diststoreerror | unable to find (an )?address for
            (master_addr|master_port|world_size)…not set | nccluniqueid…timeout | (tcpstore|c10d store)…(timeout|timed out)
            runtimeerror: socket timeout | failed to connect to (the )?(coordinat|master|gcs) | horovodrun was unable to
            only one usage of each socket address | distnetworkerror…(to connect|timed out|timeout)
        """,
        secondary=r"rendezvousconnectionerror | connection to the c10d store has failed",
    ),
    "nccl_timeout": Declaration(
        Localized("A collective operation timed out", "集合通信超时"),
        restart_cures=True,
        has_rank=False,
        message=r"""
            caught collective operation timeout | timed out waiting \d+ms for (send|recv) | watchdog got stuck
            ran for \d+ milliseconds before timing out | failed to pass monitoredbarrier | barrier timed out
            heartbeat monitor timed out | ei0002: | notify register times out | (nccl|hccl) watchdog (caught )?timeout
            ranks are stalled for longer than | stream synchronize timeout | error code is (107020|507046|507048)
            termination timeout for…exceeded | (nccl|hccl|collective) operation timed out | find timeout task
        """,
        exception=r"(nccl|hccl|collective|allreduce|all_reduce|barrier).{0,40}(timed out|timeout)",
        secondary=r"""
            nccl operations have failed or timed out | nccl communicator was aborted | received a dump signal
            missing ranks: | waiting for remainder of ranks
        """,
    ),
    "nccl_network": Declaration(
        Localized("Communication between ranks broke down", "rank 之间的通信中断"),
        restart_cures=True,
        message=r"""
            got completion (from peer|with error) | nccl warn…call to ibv_\w+ failed | nccl warn…no socket interface
            nccl warn…(no route to host|network is unreachable|connection timed out) | nccl warn…completed with error
            transport retry (count|counter) exceeded | error cqe
        """,
        exception=r"(gloo|nccl|hccl)…(no route to host|network is unreachable) | call to ibv_\w+ failed",
        secondary=r"""
            nccl(remote|system|internal)error | remote process exited or there was a network | unhandled system error
            nccl error(?!s|handl) | nccl warn…connect | gloo…(connection (closed|reset|refused)|read error|broken pipe)
            connection closed by (remote )?peer | horovod has been shut down | horovodinternalerror
            hccl (function )?error | call hccl api failed | jax distributed service detected fatal | nccl operation…failed
            distnetworkerror | retrieving nccluniqueid | stopped sending heartbeats | lost communication with a remote daemon
        """,
    ),
    "python_exception": Declaration(
        Localized("The program raised an error", "程序抛出异常"),
        restart_cures=False,
        message=r"""
            \.py: error: | : no module named | f\d{4} [\d:.]+…check failed
            error [a-z]{5,60} at line \d+ in file…\.cu | failed to register worker…to raylet | omp: error #15
            mkl_threading_layer=intel is incompatible | batch job submission failed
            srun: error: unable to (allocate|create step)
        """,
        fatal_signal=_killed_by(11, "sigsegv")
        + r"""
            segmentation fault | fatal python error | 段错误 | illegal instruction \(core dumped
            floating point exception \(core dumped
        """,
        exit_code=r"""
            failed \(exitcode: -?[1-9] | childfailederror | exits with return code = -?[1-9] | returned non-zero exit status
            exited with exit code [1-9] | exited with non-zero status | processexitedexception | aborted \(core dumped
            terminate called (after|without) | child process with pid \d+ terminated with code | died with <signals
            launch info…(pod failed|exit code -?[1-9]) | workers? \(pid\(s\)[\d,]+\) exited unexpectedly
            workers exit unexpectedly | actor died unexpectedly | a worker died or was killed | brokenprocesspool
            pin memory thread exited | blocking queue is killed | subprocesses has abruptly died
            signalexception | actor…temporarily unavailable | exited unexpectedly with exit code
            : command not found$ | 不是内部或外部命令 | : 未找到命令
            is not recognized as an internal | sh: line \d+: syntax error | 已放弃
        """,
    ),
    "none": Declaration(
        Localized(
            "The process ended abnormally, and its output does not say why",
            "进程异常退出，输出中没有可识别的原因",
        ),
        restart_cures=True,
    ),
}


def restart_can_cure(cause: Cause) -> bool:
    return DECLARATIONS[cause].restart_cures
