import com.xxl.job.core.context.XxlJobHelper;
import com.xxl.job.core.executor.impl.XxlJobSimpleExecutor;
import com.xxl.job.core.handler.annotation.XxlJob;
import java.lang.reflect.Field;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;

/** Runs XXL-JOB's executor with the scenario's handlers. Arguments: admin URL, application name, port. */
public class ScenarioExecutor {
    private final Set<Long> failedJobIds = ConcurrentHashMap.newKeySet();

    public static void main(String[] arguments) throws Exception {
        redirectWildcardAddressToLoopback();
        XxlJobSimpleExecutor executor = new XxlJobSimpleExecutor();
        executor.setAdminAddresses(arguments[0]);
        executor.setAppname(arguments[1]);
        executor.setIp("127.0.0.1");
        executor.setPort(Integer.parseInt(arguments[2]));
        executor.setAccessToken(System.getenv("ACCESS_TOKEN"));
        executor.setLogPath(Path.of("logs-" + arguments[2]).toAbsolutePath().toString());
        executor.setXxlJobBeanList(List.of(new ScenarioExecutor()));
        executor.start();
        Runtime.getRuntime().addShutdownHook(new Thread(executor::destroy));
        Thread.currentThread().join();
    }

    /** The executor has no setting for its bind address, so replace the wildcard address that this JVM caches. */
    private static void redirectWildcardAddressToLoopback() throws ReflectiveOperationException {
        Field implementationField = InetAddress.class.getDeclaredField("impl");
        implementationField.setAccessible(true);
        Object implementation = implementationField.get(null);
        Field addressField = implementation.getClass().getDeclaredField("anyLocalAddress");
        addressField.setAccessible(true);
        addressField.set(implementation, InetAddress.getLoopbackAddress());
        InetAddress bindAddress = new InetSocketAddress(0).getAddress();
        if (!bindAddress.isLoopbackAddress()) {
            throw new IllegalStateException("the bind address is " + bindAddress + "; expected a loopback address");
        }
    }

    @XxlJob("succeed")
    public void reportSuccess() {
        XxlJobHelper.handleSuccess();
    }

    @XxlJob("fail")
    public void throwException() {
        throw new IllegalStateException("every attempt fails");
    }

    @XxlJob("fail_once")
    public void failFirstAttempt() {
        if (failedJobIds.add(XxlJobHelper.getJobId())) {
            XxlJobHelper.handleFail("the first attempt fails");
        }
    }

    @XxlJob("fail_second_shard")
    public void failSecondShard() {
        if (XxlJobHelper.getShardIndex() == 1) {
            XxlJobHelper.handleFail("shard 1 fails");
        }
    }

    /** Creates the file started-JOB_ID in the working directory, then blocks until release-JOB_ID exists. */
    @XxlJob("wait_for_release")
    public void waitForRelease() throws Exception {
        Files.writeString(Path.of("started-" + XxlJobHelper.getJobId()), "");
        while (!Files.exists(Path.of("release-" + XxlJobHelper.getJobId()))) {
            Thread.sleep(200);
        }
    }
}
